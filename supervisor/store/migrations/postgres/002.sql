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

CREATE TABLE commits (writer text COLLATE "C" PRIMARY KEY, number bigint NOT NULL);

-- Sessions can be parked, can be jobs, and can have deliveries waiting.
ALTER TABLE sessions_v2 RENAME ready_at TO runnable_at;
ALTER TABLE sessions_v2
    ADD waiting_for text COLLATE "C",
    ADD job boolean NOT NULL DEFAULT false,
    ADD has_deliveries boolean NOT NULL DEFAULT false;
DROP INDEX sessions_claimable;
CREATE INDEX sessions_claimable ON sessions_v2 (worker, runnable_at)
    WHERE pending > 0 AND owner IS NULL AND waiting_for IS NULL;
CREATE INDEX sessions_parked ON sessions_v2 (runnable_at) WHERE waiting_for IS NOT NULL;

-- Retention now removes the rows of deleted sessions, and leaves a tombstone for each.
UPDATE sessions_v2 SET sweep_at = 0 WHERE next_seq = first_seq;
CREATE TABLE tombstones (
    digest bytea PRIMARY KEY,
    version bigint NOT NULL,
    next_id bigint NOT NULL,
    next_seq bigint NOT NULL,
    claim bigint NOT NULL
);

CREATE TABLE crashes (run text COLLATE "C" PRIMARY KEY, record bytea NOT NULL);
INSERT INTO crashes
    SELECT id, convert_to('{"total":' || streak || ',"streak":' || streak || '}', 'UTF8')
    FROM runs WHERE streak > 0 AND last_id IS NULL;

ALTER TABLE runs
    DROP streak,
    ADD retry_of text COLLATE "C",
    ADD times_out_at float8,
    ADD error bytea,
    ADD retried_as text COLLATE "C";
UPDATE runs AS r
    SET error = (SELECT data FROM batches AS b WHERE b.key = r.key AND b.last_id = r.last_id)
    WHERE dead;
DROP INDEX runs_dead;
CREATE INDEX runs_timed ON runs (times_out_at) WHERE times_out_at IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_failed ON runs (split_part(key, '/', 1), settled, seq) WHERE error IS NOT NULL;

ALTER TABLE checkpoints RENAME mark TO tail_from;

CREATE TABLE deliveries (
    key text COLLATE "C" NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    size bigint NOT NULL,
    accepted float8,
    message bytea NOT NULL,
    PRIMARY KEY (key, number)
);
ALTER TABLE deliveries ALTER message SET STORAGE EXTERNAL;
