BEGIN TRANSACTION;
CREATE TABLE log (
        id TEXT REFERENCES records ON DELETE CASCADE, number INTEGER, entry BLOB NOT NULL, PRIMARY KEY (id, number)
    );
INSERT INTO "log" VALUES('video_18f5c6f9afc14dbe39bdd759cc880c0b2ed3a84a',0,CAST('{"progress":null,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f5c6f9afc14dbe39bdd759cc880c0b2ed3a84a',1,CAST('{"progress":0,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f5c6f9afc14dbe39bdd759cc880c0b2ed3a84a',2,CAST('{"progress":99,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f5c6fa2feb0a8f4a939ff5b934f2850f0d3e91',0,CAST('{"progress":null,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f5c6fa2feb0a8f4a939ff5b934f2850f0d3e91',1,CAST('{"progress":0,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f5c6fa2feb0a8f4a939ff5b934f2850f0d3e91',2,CAST('{"progress":99,"format":1}' AS BLOB));
CREATE TABLE records (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, previous TEXT NOT NULL, expires REAL NOT NULL,
        fence INTEGER NOT NULL, lease REAL, data BLOB NOT NULL
    );
INSERT INTO "records" VALUES('video_18f5c6f9afc14dbe39bdd759cc880c0b2ed3a84a','5d865deae06fbd34fe9ce848f3e5fc4368f2f612b18aef47f29f2164563a0140','',2.7985624019028453827e+09,1,NULL,CAST('{"video":{"id":"video_18f5c6f9afc14dbe39bdd759cc880c0b2ed3a84a","object":"video","status":"completed","progress":100,"created_at":1798562401,"expires_at":2798562401,"completed_at":1798562403,"error":null,"model":"film","prompt":"old-secret","size":"48x32","seconds":"1","duration":1.0,"fps":1,"n":1,"seed":1052463130},"files":["2798562402-2f17cc204857cdd15c19ed12222c3051.mp4"],"format":1}' AS BLOB));
INSERT INTO "records" VALUES('video_18f5c6fa2feb0a8f4a939ff5b934f2850f0d3e91','cc0e7608b73ea73b08fd28b582c21ba4ce5a0b1c9202bf7d2dcc85366205b622','',2.79856240405596494663e+09,1,NULL,CAST('{"video":{"id":"video_18f5c6fa2feb0a8f4a939ff5b934f2850f0d3e91","object":"video","status":"completed","progress":100,"created_at":1798562404,"expires_at":2798562404,"completed_at":1798562405,"error":null,"model":"film","prompt":"plain-secret","size":"48x32","seconds":"1","duration":1.0,"fps":1,"n":1,"seed":118946746},"files":["2798562405-320aef5521b32cc45e767281a50453da.mp4"],"format":1}' AS BLOB));
CREATE TABLE work (id TEXT PRIMARY KEY REFERENCES records ON DELETE CASCADE, work BLOB NOT NULL);
CREATE INDEX by_expiry ON records (expires);
CREATE INDEX by_lease ON records (lease) WHERE lease IS NOT NULL;
CREATE INDEX by_owner ON records (owner, id);
COMMIT;
PRAGMA user_version = 1;
