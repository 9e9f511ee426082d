PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE log (
        id TEXT REFERENCES records ON DELETE CASCADE, number INTEGER, entry BLOB NOT NULL, PRIMARY KEY (id, number)
    );
CREATE TABLE records (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, previous TEXT NOT NULL, expires REAL NOT NULL,
        fence INTEGER NOT NULL, lease REAL, data BLOB NOT NULL
    );
CREATE TABLE work (id TEXT PRIMARY KEY REFERENCES records ON DELETE CASCADE, work BLOB NOT NULL);
CREATE INDEX by_expiry ON records (expires);
CREATE INDEX by_lease ON records (lease) WHERE lease IS NOT NULL;
CREATE INDEX by_owner ON records (owner, id);
COMMIT;
