CREATE TABLE secret (value BLOB NOT NULL) STRICT;
INSERT INTO secret VALUES (randomblob(32));

CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    workers TEXT NOT NULL,
    serving TEXT NOT NULL,
    skew REAL NOT NULL,
    expires_at REAL NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE probes (count INTEGER NOT NULL) STRICT;
INSERT INTO probes VALUES (0);

CREATE TABLE sessions (
    key TEXT PRIMARY KEY,
    worker TEXT NOT NULL,
    version INTEGER NOT NULL,
    first_id INTEGER NOT NULL,
    next_id INTEGER NOT NULL,
    first_seq INTEGER NOT NULL,
    next_seq INTEGER NOT NULL,
    open_seq INTEGER NOT NULL,
    pending INTEGER NOT NULL,
    pending_bytes INTEGER NOT NULL,
    handled INTEGER NOT NULL,
    restarts INTEGER NOT NULL,
    state_version INTEGER NOT NULL,
    owner TEXT,
    claim INTEGER NOT NULL,
    revoked INTEGER NOT NULL,
    position INTEGER NOT NULL,
    cancelling TEXT,
    ready_at REAL,
    sweep_at REAL
) STRICT, WITHOUT ROWID;
CREATE INDEX sessions_claimable ON sessions (worker, ready_at) WHERE pending > 0 AND owner IS NULL;
CREATE INDEX sessions_owned ON sessions (owner) WHERE owner IS NOT NULL;
CREATE INDEX sessions_sweepable ON sessions (worker, sweep_at) WHERE sweep_at IS NOT NULL;

CREATE TABLE states (key TEXT PRIMARY KEY, data BLOB NOT NULL) STRICT;

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    seq INTEGER NOT NULL,
    size INTEGER NOT NULL,
    idempotency TEXT,
    digest BLOB,
    deadline REAL,
    accepted REAL,
    submitted REAL,
    status TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    streak INTEGER NOT NULL,
    first_id INTEGER,
    last_id INTEGER,
    dead INTEGER NOT NULL,
    started REAL,
    finished REAL,
    claimed REAL,
    settled REAL,
    message BLOB NOT NULL  -- last, so that reading the rest skips its overflow pages
) STRICT;
CREATE UNIQUE INDEX runs_in_order ON runs (key, seq);
CREATE INDEX runs_idempotent ON runs (key, idempotency) WHERE idempotency IS NOT NULL;
CREATE INDEX runs_due ON runs (deadline) WHERE deadline IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_dead ON runs (key, seq) WHERE dead;

CREATE TABLE checkpoints (
    run TEXT PRIMARY KEY,
    mark INTEGER NOT NULL,
    logged INTEGER NOT NULL,
    progress BLOB NOT NULL
) STRICT;

CREATE TABLE batches (
    key TEXT NOT NULL,
    first_id INTEGER NOT NULL,
    last_id INTEGER NOT NULL,
    run TEXT NOT NULL,
    name TEXT NOT NULL,
    occurred_at REAL,
    recorded_at REAL NOT NULL,
    data BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX batches_in_order ON batches (key, last_id);

CREATE TABLE parts (
    run TEXT NOT NULL,
    artifact TEXT NOT NULL,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (run, artifact, number)
) STRICT;

CREATE TABLE refusals (
    worker TEXT NOT NULL,
    number INTEGER NOT NULL,
    key TEXT NOT NULL,
    reason TEXT NOT NULL,
    refused_at REAL NOT NULL,
    PRIMARY KEY (worker, number)
) STRICT, WITHOUT ROWID;

CREATE TABLE tallies (worker TEXT PRIMARY KEY, refused INTEGER NOT NULL) STRICT, WITHOUT ROWID;
