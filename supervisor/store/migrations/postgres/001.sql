CREATE TABLE secret (value bytea NOT NULL);
INSERT INTO secret VALUES (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));

CREATE TABLE nodes (
    id text COLLATE "C" PRIMARY KEY,
    name text COLLATE "C" NOT NULL,
    workers text COLLATE "C" NOT NULL,
    serving text COLLATE "C" NOT NULL,
    skew float8 NOT NULL,
    expires_at float8 NOT NULL,
    client text NOT NULL DEFAULT current_setting('application_name')  -- names its connections
);

CREATE TABLE marks (node text COLLATE "C" PRIMARY KEY, mark bigint NOT NULL);

CREATE TABLE sessions (
    key text COLLATE "C" PRIMARY KEY,
    worker text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    first_id bigint NOT NULL,
    next_id bigint NOT NULL,
    first_seq bigint NOT NULL,
    next_seq bigint NOT NULL,
    open_seq bigint NOT NULL,
    pending bigint NOT NULL,
    pending_bytes bigint NOT NULL,
    handled bigint NOT NULL,
    restarts bigint NOT NULL,
    state_version bigint NOT NULL,
    owner text COLLATE "C",
    claim bigint NOT NULL,
    revoked boolean NOT NULL,
    position bigint NOT NULL,
    cancelling text COLLATE "C",
    ready_at float8,
    sweep_at float8
) WITH (fillfactor = 70);
CREATE INDEX sessions_claimable ON sessions (worker, ready_at) WHERE pending > 0 AND owner IS NULL;
CREATE INDEX sessions_owned ON sessions (owner) WHERE owner IS NOT NULL;
CREATE INDEX sessions_sweepable ON sessions (worker, sweep_at) WHERE sweep_at IS NOT NULL;

CREATE TABLE states (key text COLLATE "C" PRIMARY KEY, data bytea NOT NULL);

CREATE TABLE runs (
    id text COLLATE "C" PRIMARY KEY,
    key text COLLATE "C" NOT NULL,
    seq bigint NOT NULL,
    size bigint NOT NULL,
    idempotency text COLLATE "C",
    digest bytea,
    deadline float8,
    accepted float8,
    submitted float8,
    status text COLLATE "C" NOT NULL,
    attempts bigint NOT NULL,
    streak bigint NOT NULL,
    first_id bigint,
    last_id bigint,
    dead boolean NOT NULL,
    started float8,
    finished float8,
    claimed float8,
    settled float8,
    message bytea NOT NULL
);
CREATE UNIQUE INDEX runs_in_order ON runs (key, seq);
CREATE INDEX runs_idempotent ON runs (key, idempotency) WHERE idempotency IS NOT NULL;
CREATE INDEX runs_due ON runs (deadline) WHERE deadline IS NOT NULL AND last_id IS NULL;
CREATE INDEX runs_dead ON runs (key, seq) WHERE dead;

CREATE TABLE checkpoints (
    run text COLLATE "C" PRIMARY KEY,
    mark bigint NOT NULL,
    logged bigint NOT NULL,
    progress bytea NOT NULL
);

CREATE TABLE batches (
    key text COLLATE "C" NOT NULL,
    first_id bigint NOT NULL,
    last_id bigint NOT NULL,
    run text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    occurred_at float8,
    recorded_at float8 NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (key, last_id)
);

CREATE TABLE parts (
    run text COLLATE "C" NOT NULL,
    artifact text COLLATE "C" NOT NULL,
    number bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (run, artifact, number)
);

CREATE TABLE refusals (
    worker text COLLATE "C" NOT NULL,
    number bigint NOT NULL,
    key text COLLATE "C" NOT NULL,
    reason text COLLATE "C" NOT NULL,
    refused_at float8 NOT NULL,
    PRIMARY KEY (worker, number)
);

CREATE TABLE tallies (worker text COLLATE "C" PRIMARY KEY, refused bigint NOT NULL);

-- PostgreSQL's default compression takes longer than the write that it saves.
ALTER TABLE batches ALTER data SET STORAGE EXTERNAL;
ALTER TABLE parts ALTER data SET STORAGE EXTERNAL;
ALTER TABLE states ALTER data SET STORAGE EXTERNAL;
ALTER TABLE runs ALTER message SET STORAGE EXTERNAL;
