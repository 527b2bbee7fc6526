-- Nodes of format 1 may be running, and they check the format only as they start. Each of their
-- transactions begins with `sessions` or ends with `marks`, so both now raise an error that those
-- nodes log. They can't renew their leases either, so they stop their runs and others take over.
LOCK sessions;
CREATE FUNCTION refuse_format_1() RETURNS boolean STABLE LANGUAGE plpgsql AS $$ BEGIN
    RAISE 'the store has been upgraded to format 2, so this node has stopped working; upgrade supervisord-lite and start it again';
END $$;
CREATE TABLE sessions_v1 (LIKE sessions);
ALTER TABLE sessions RENAME TO sessions_v2;
CREATE VIEW sessions AS SELECT * FROM sessions_v1 WHERE refuse_format_1();
ALTER TABLE marks ADD CHECK (refuse_format_1()) NOT VALID;
ALTER TABLE nodes ADD format bigint NOT NULL DEFAULT 1;
ALTER TABLE nodes ADD CHECK (CASE WHEN format = 1 THEN refuse_format_1() END) NOT VALID;

-- For each writer, the number of its last commit and of the last commit that it gave up on.
-- A commit that was given up on is refused if it arrives late.
CREATE TABLE commits (
    writer text COLLATE "C" PRIMARY KEY,
    number bigint NOT NULL,
    given_up bigint NOT NULL DEFAULT 0
);

CREATE FUNCTION as_assumed(holds boolean) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    IF holds THEN RETURN true; END IF;
    RAISE serialization_failure USING MESSAGE =
        'supervisord-lite began this transaction on facts that have changed, and will repeat it';
END $$;

-- Sessions can be parked, can be jobs, and can have deliveries waiting and a priority.
ALTER TABLE sessions_v2 RENAME ready_at TO runnable_at;
ALTER TABLE sessions_v2
    ADD waiting_for text COLLATE "C",
    ADD job boolean NOT NULL DEFAULT false,
    ADD has_deliveries boolean NOT NULL DEFAULT false,
    ADD wakeups bigint NOT NULL DEFAULT 0,
    ADD timers bigint NOT NULL DEFAULT 0,
    ADD timer_bytes bigint NOT NULL DEFAULT 0,
    ADD priority bigint NOT NULL DEFAULT 0,
    ADD outranked bigint NOT NULL DEFAULT 0,
    ADD used_at float8;
UPDATE sessions_v2 AS s SET used_at = coalesce(
    (SELECT settled FROM runs AS r WHERE r.key = s.key ORDER BY seq DESC LIMIT 1),
    date_part('epoch', now())
);
DROP INDEX sessions_claimable;
CREATE INDEX sessions_claimable ON sessions_v2 (worker, priority DESC, runnable_at)
    WHERE pending > 0 AND owner IS NULL AND waiting_for IS NULL;
CREATE INDEX sessions_parked ON sessions_v2 (runnable_at)
    WHERE waiting_for IS NOT NULL AND runnable_at IS NOT NULL;
CREATE INDEX sessions_parked_by_worker ON sessions_v2 (worker, waiting_for)
    WHERE waiting_for IS NOT NULL;
-- This index's condition is written so that no other index can serve the query that uses it.
CREATE INDEX sessions_held_up ON sessions_v2 (worker)
    WHERE coalesce(waiting_for, '') <> '' AND pending > 1;

-- Retention now removes the rows of deleted sessions, and leaves a tombstone for each.
UPDATE sessions_v2 SET sweep_at = 0 WHERE next_seq = first_seq;
CREATE TABLE tombstones (
    digest bytea PRIMARY KEY,
    version bigint NOT NULL,
    next_id bigint NOT NULL,
    next_seq bigint NOT NULL,
    claim bigint NOT NULL
);

CREATE TABLE run_logs (run text COLLATE "C" PRIMARY KEY, record bytea NOT NULL);
CREATE TABLE crashes (run text COLLATE "C" PRIMARY KEY, record bytea NOT NULL);
INSERT INTO crashes
    SELECT id, convert_to('{"total":' || streak || ',"streak":' || streak || '}', 'UTF8')
    FROM runs WHERE streak > 0 AND last_id IS NULL;

ALTER TABLE runs
    DROP streak,
    ADD retry_of text COLLATE "C",
    ADD first_run text COLLATE "C",
    ADD times_out_at float8,
    ADD error bytea,
    ADD retried_as text COLLATE "C",
    ADD due_at float8,
    ADD asker text COLLATE "C",
    ADD caller text COLLATE "C",
    ADD priority bigint NOT NULL DEFAULT 0,
    ADD traceparent text,
    ADD has_steps boolean NOT NULL DEFAULT false,
    ADD waking boolean NOT NULL DEFAULT false,
    ADD parked boolean NOT NULL DEFAULT false;
UPDATE runs AS r
    SET error = (SELECT data FROM batches AS b WHERE b.key = r.key AND b.last_id = r.last_id)
    WHERE dead;
DROP INDEX runs_dead;
CREATE INDEX runs_timed ON runs (times_out_at) WHERE times_out_at IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_called ON runs (caller) WHERE caller IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_listed ON runs (
    split_part(key, '/', 1),
    (CASE WHEN parked AND status = 'waiting' THEN 'parked' ELSE status END),
    submitted,
    id
);
CREATE INDEX runs_failed ON runs (split_part(key, '/', 1), settled, seq) WHERE error IS NOT NULL;
CREATE INDEX runs_dead_letters ON runs (split_part(key, '/', 1), settled, id) WHERE dead;

ALTER TABLE checkpoints RENAME mark TO tail_from;

CREATE TABLE deliveries (
    key text COLLATE "C" NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    size bigint NOT NULL,
    accepted float8,
    run text COLLATE "C",
    asker text COLLATE "C",
    job boolean NOT NULL DEFAULT false,
    delayed boolean NOT NULL DEFAULT false,
    priority bigint NOT NULL DEFAULT 0,
    traceparent text,
    message bytea NOT NULL,
    PRIMARY KEY (key, number)
);
ALTER TABLE deliveries ALTER message SET STORAGE EXTERNAL;
CREATE INDEX deliveries_of_runs ON deliveries (run) WHERE run IS NOT NULL;

-- Steps and waits.
ALTER TABLE batches ADD step text COLLATE "C";
ALTER TABLE checkpoints ADD steps_from bigint NOT NULL DEFAULT 0;
ALTER TABLE checkpoints ADD steps_ahead bytea;
CREATE TABLE steps (
    run text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    number bigint NOT NULL,
    kind text COLLATE "C" NOT NULL,
    status text COLLATE "C" NOT NULL,
    parent text COLLATE "C",
    turn bigint NOT NULL,
    first_id bigint,
    due_at float8,
    answered boolean NOT NULL DEFAULT false,
    started float8,
    finished float8,
    result bytea,
    PRIMARY KEY (run, name)
);
-- This index's condition is always true. It keeps a search by name from choosing this index, which
-- would read all the steps of the run.
CREATE INDEX steps_in_order ON steps (run, number) WHERE number >= 0;
CREATE INDEX steps_unfinished ON steps (run, answered, due_at)
    WHERE status IN ('running', 'waiting', 'interrupted');

CREATE TABLE signals (
    run text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    received_at float8 NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (run, name)
);

CREATE TABLE asks (
    run text COLLATE "C" PRIMARY KEY,
    key text COLLATE "C" NOT NULL,
    asker text COLLATE "C" NOT NULL,
    asker_key text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    place bigint NOT NULL,
    status text COLLATE "C" NOT NULL,
    answer bytea
);
CREATE INDEX asks_in_order ON asks (asker, name, place);
CREATE INDEX asks_open ON asks (asker_key, name) WHERE status = 'open';

CREATE TABLE notices (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key text COLLATE "C" NOT NULL,
    run text COLLATE "C" NOT NULL,
    status text COLLATE "C",
    size bigint NOT NULL,
    answer bytea
);
CREATE INDEX notices_in_order ON notices (key, number);

-- Delays and schedules.
CREATE TABLE timers (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key text COLLATE "C" NOT NULL,
    name text COLLATE "C",
    target text COLLATE "C",
    run text COLLATE "C",
    due_at float8 NOT NULL,
    size bigint NOT NULL,
    traceparent text,
    message bytea NOT NULL
);
CREATE INDEX timers_due ON timers (due_at);
CREATE INDEX timers_in_order ON timers (key, due_at, number);
CREATE UNIQUE INDEX timers_named ON timers (key, name) WHERE name IS NOT NULL;
CREATE INDEX timers_aimed ON timers (target) WHERE target IS NOT NULL;
CREATE INDEX runs_delayed ON runs (key) WHERE status = 'delayed';

ALTER TABLE nodes ADD schedules text COLLATE "C" NOT NULL DEFAULT '';
CREATE TABLE ticks (
    schedule text COLLATE "C" PRIMARY KEY,
    rule text COLLATE "C" NOT NULL,
    next_at float8 NOT NULL,
    planned_at float8 NOT NULL,
    last_at float8,
    last_run text COLLATE "C",
    skipped bigint NOT NULL
);

-- This column is set only in rows that were copied from SQLite.
ALTER TABLE batches ADD pieces bytea;
