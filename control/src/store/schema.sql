-- Each row is one JSON document, beside the columns that it is found by. Only TEXT and BIGINT are used.

CREATE TABLE store (format BIGINT NOT NULL, position BIGINT NOT NULL);

CREATE TABLE settings (name TEXT PRIMARY KEY, doc TEXT NOT NULL);
CREATE TABLE sealed (name TEXT PRIMARY KEY, doc TEXT NOT NULL);

-- A deleted sandbox keeps its row, so that its id stays with its tenant and its generations are never reused.
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, state TEXT NOT NULL, worker TEXT NOT NULL, due BIGINT NOT NULL,
    doc TEXT NOT NULL
);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, id);
CREATE INDEX sandboxes_by_worker ON sandboxes (worker);
CREATE INDEX sandboxes_by_due ON sandboxes (due);

CREATE TABLE activity (uid TEXT NOT NULL, proxy TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (uid, proxy));

CREATE TABLE api_keys (id TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE, doc TEXT NOT NULL);

CREATE TABLE tokens (
    digest TEXT PRIMARY KEY, id TEXT NOT NULL UNIQUE, sandbox TEXT NOT NULL, api_key TEXT NOT NULL,
    expires BIGINT NOT NULL, doc TEXT NOT NULL
);
CREATE INDEX tokens_by_sandbox ON tokens (sandbox, id);
CREATE INDEX tokens_by_api_key ON tokens (api_key);
CREATE INDEX tokens_by_expiry ON tokens (expires);

CREATE TABLE join_tokens (digest TEXT PRIMARY KEY, name TEXT NOT NULL, expires BIGINT NOT NULL, doc TEXT NOT NULL);

CREATE TABLE receivers (name TEXT PRIMARY KEY, doc TEXT NOT NULL);

-- The latest change to each subject. A receiver that was away gets the state it missed, and not the history.
CREATE TABLE feed (
    subject TEXT PRIMARY KEY, audience TEXT NOT NULL, position BIGINT NOT NULL, expires BIGINT NOT NULL,
    doc TEXT NOT NULL
);
CREATE INDEX feed_by_audience ON feed (audience, position);
CREATE INDEX feed_by_expiry ON feed (expires);

CREATE TABLE events (position BIGINT PRIMARY KEY, tenant TEXT NOT NULL, time BIGINT NOT NULL, doc TEXT NOT NULL);
CREATE INDEX events_by_tenant ON events (tenant, position);
CREATE INDEX events_by_time ON events (time);
