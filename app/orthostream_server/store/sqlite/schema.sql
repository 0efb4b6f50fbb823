CREATE TABLE clock (changes INTEGER NOT NULL);
INSERT INTO clock VALUES (0);

CREATE TABLE streams (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    incarnation TEXT NOT NULL,
    created REAL NOT NULL,
    position INTEGER NOT NULL,
    token TEXT NOT NULL,
    saved INTEGER NOT NULL,
    saved_token TEXT NOT NULL,
    trimmed INTEGER NOT NULL,
    changed INTEGER NOT NULL,  -- the clock at the last append, which workers poll
    holder TEXT NOT NULL DEFAULT '',
    expires REAL NOT NULL DEFAULT 0
);
CREATE INDEX streams_by_change ON streams (changed);

CREATE TABLE log (
    stream INTEGER NOT NULL REFERENCES streams ON DELETE CASCADE,
    position INTEGER NOT NULL,
    token TEXT NOT NULL,
    previous TEXT NOT NULL,
    data BLOB NOT NULL,  -- or text: the id of the upload that holds a large entry
    PRIMARY KEY (stream, position)
);

-- An upload is a checkpoint once it has a stream. `started` is infinite while it is kept, and 0 once it may go.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    stream INTEGER UNIQUE REFERENCES streams ON DELETE CASCADE,
    started REAL NOT NULL
) WITHOUT ROWID;

CREATE TABLE chunks (
    upload TEXT NOT NULL REFERENCES uploads ON DELETE CASCADE,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (upload, number)
);

CREATE TABLE receipts (
    stream INTEGER NOT NULL REFERENCES streams ON DELETE CASCADE,
    key BLOB NOT NULL,
    digest BLOB NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (stream, key)
) WITHOUT ROWID;
CREATE INDEX receipts_by_expiry ON receipts (expires);

CREATE TABLE notes (
    stream INTEGER NOT NULL REFERENCES streams ON DELETE CASCADE,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (stream, key)
)
