-- Sessions can be parked, can be jobs, and can have deliveries waiting and a priority.
ALTER TABLE sessions RENAME TO sessions_v2;
ALTER TABLE sessions_v2 RENAME ready_at TO runnable_at;
ALTER TABLE sessions_v2 ADD waiting_for TEXT;
ALTER TABLE sessions_v2 ADD job INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions_v2 ADD has_deliveries INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions_v2 ADD wakeups INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions_v2 ADD timers INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions_v2 ADD timer_bytes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions_v2 ADD priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions_v2 ADD outranked INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions_v2 ADD used_at REAL;
UPDATE sessions_v2 AS s SET used_at = coalesce(
    (SELECT settled FROM runs AS r WHERE r.key = s.key ORDER BY seq DESC LIMIT 1),
    (julianday('now') - 2440587.5) * 86400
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
    digest BLOB PRIMARY KEY,
    version INTEGER NOT NULL,
    next_id INTEGER NOT NULL,
    next_seq INTEGER NOT NULL,
    claim INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE run_logs (run TEXT PRIMARY KEY, record BLOB NOT NULL) STRICT;
CREATE TABLE crashes (run TEXT PRIMARY KEY, record BLOB NOT NULL) STRICT;
INSERT INTO crashes
    SELECT id, CAST('{"total":' || streak || ',"streak":' || streak || '}' AS BLOB)
    FROM runs WHERE streak > 0 AND last_id IS NULL;

-- The table is rebuilt, because added columns would come after `message`, which must be last.
ALTER TABLE runs RENAME TO runs_v1;
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    seq INTEGER NOT NULL,
    size INTEGER NOT NULL,
    idempotency TEXT,
    digest BLOB,
    retry_of TEXT,
    first_run TEXT,
    deadline REAL,
    accepted REAL,
    submitted REAL,
    due_at REAL,
    asker TEXT,
    caller TEXT,
    priority INTEGER NOT NULL DEFAULT 0,
    traceparent TEXT,
    status TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    times_out_at REAL,
    first_id INTEGER,
    last_id INTEGER,
    dead INTEGER NOT NULL,
    error BLOB,
    retried_as TEXT,
    started REAL,
    finished REAL,
    claimed REAL,
    settled REAL,
    has_steps INTEGER NOT NULL DEFAULT 0,
    waking INTEGER NOT NULL DEFAULT 0,
    parked INTEGER NOT NULL DEFAULT 0,
    message BLOB NOT NULL  -- last, so that reading the rest skips its overflow pages
) STRICT;
INSERT INTO runs (
    id, key, seq, size, idempotency, digest, deadline, accepted, submitted, status, attempts,
    first_id, last_id, dead, started, finished, claimed, settled, message, error
) SELECT
    id, key, seq, size, idempotency, digest, deadline, accepted, submitted, status, attempts,
    first_id, last_id, dead, started, finished, claimed, settled, message,
    CASE WHEN dead THEN
        (SELECT data FROM batches AS b WHERE b.key = r.key AND b.last_id = r.last_id)
    END
FROM runs_v1 AS r;
DROP TABLE runs_v1;
CREATE UNIQUE INDEX runs_in_order ON runs (key, seq);
CREATE INDEX runs_idempotent ON runs (key, idempotency) WHERE idempotency IS NOT NULL;
CREATE INDEX runs_due ON runs (deadline) WHERE deadline IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_timed ON runs (times_out_at) WHERE times_out_at IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_called ON runs (caller) WHERE caller IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_listed ON runs (
    substr(key, 1, instr(key, '/') - 1),
    (CASE WHEN parked AND status = 'waiting' THEN 'parked' ELSE status END),
    submitted,
    id
);
CREATE INDEX runs_failed ON runs (substr(key, 1, instr(key, '/') - 1), settled, seq)
    WHERE error IS NOT NULL;
CREATE INDEX runs_dead_letters ON runs (substr(key, 1, instr(key, '/') - 1), settled, id) WHERE dead;

ALTER TABLE checkpoints RENAME mark TO tail_from;

CREATE TABLE deliveries (
    number INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    size INTEGER NOT NULL,
    accepted REAL,
    run TEXT,
    asker TEXT,
    job INTEGER NOT NULL DEFAULT 0,
    delayed INTEGER NOT NULL DEFAULT 0,
    priority INTEGER NOT NULL DEFAULT 0,
    traceparent TEXT,
    message BLOB NOT NULL
) STRICT;
CREATE INDEX deliveries_in_order ON deliveries (key);
CREATE INDEX deliveries_of_runs ON deliveries (run) WHERE run IS NOT NULL;

ALTER TABLE nodes ADD format INTEGER NOT NULL DEFAULT 1;

CREATE TABLE clock (boot TEXT NOT NULL, epoch REAL NOT NULL) STRICT;
INSERT INTO clock VALUES ('', 0);

-- Steps and waits.
ALTER TABLE batches ADD step TEXT;
ALTER TABLE checkpoints ADD steps_from INTEGER NOT NULL DEFAULT 0;
ALTER TABLE checkpoints ADD steps_ahead BLOB;
CREATE TABLE steps (
    run TEXT NOT NULL,
    name TEXT NOT NULL,
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    status TEXT NOT NULL,
    parent TEXT,
    turn INTEGER NOT NULL,
    first_id INTEGER,
    due_at REAL,
    answered INTEGER NOT NULL DEFAULT 0,
    started REAL,
    finished REAL,
    result BLOB,
    PRIMARY KEY (run, name)
) STRICT;
-- This index's condition is always true. It keeps a search by name from choosing this index, which
-- would read all the steps of the run.
CREATE INDEX steps_in_order ON steps (run, number) WHERE number >= 0;
CREATE INDEX steps_unfinished ON steps (run, answered, due_at)
    WHERE status IN ('running', 'waiting', 'interrupted');

CREATE TABLE signals (
    run TEXT NOT NULL,
    name TEXT NOT NULL,
    received_at REAL NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (run, name)
) STRICT;

CREATE TABLE asks (
    run TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    asker TEXT NOT NULL,
    asker_key TEXT NOT NULL,
    name TEXT NOT NULL,
    place INTEGER NOT NULL,
    status TEXT NOT NULL,
    answer BLOB
) STRICT;
CREATE INDEX asks_in_order ON asks (asker, name, place);
CREATE INDEX asks_open ON asks (asker_key, name) WHERE status = 'open';

CREATE TABLE notices (
    number INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    run TEXT NOT NULL,
    status TEXT,
    size INTEGER NOT NULL,
    answer BLOB
) STRICT;
CREATE INDEX notices_in_order ON notices (key, number);

-- Delays and schedules.
CREATE TABLE timers (
    number INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    name TEXT,
    target TEXT,
    run TEXT,
    due_at REAL NOT NULL,
    size INTEGER NOT NULL,
    traceparent TEXT,
    message BLOB NOT NULL
) STRICT;
CREATE INDEX timers_due ON timers (due_at);
CREATE INDEX timers_in_order ON timers (key, due_at, number);
CREATE UNIQUE INDEX timers_named ON timers (key, name) WHERE name IS NOT NULL;
CREATE INDEX timers_aimed ON timers (target) WHERE target IS NOT NULL;
CREATE INDEX runs_delayed ON runs (key) WHERE status = 'delayed';

ALTER TABLE nodes ADD schedules TEXT NOT NULL DEFAULT '';
CREATE TABLE ticks (
    schedule TEXT PRIMARY KEY,
    rule TEXT NOT NULL,
    next_at REAL NOT NULL,
    planned_at REAL NOT NULL,
    last_at REAL,
    last_run TEXT,
    skipped INTEGER NOT NULL
) STRICT;

-- The newest events of slow streams, and the rows that they are then packed into.
CREATE TABLE journal (number INTEGER PRIMARY KEY, record BLOB NOT NULL) STRICT;
ALTER TABLE batches ADD pieces BLOB;
