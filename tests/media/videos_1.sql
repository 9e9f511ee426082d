BEGIN TRANSACTION;
CREATE TABLE log (
        id TEXT REFERENCES records ON DELETE CASCADE, number INTEGER, entry BLOB NOT NULL, PRIMARY KEY (id, number)
    );
INSERT INTO "log" VALUES('video_18f50695b736809b71dd025c83afddf2c741e411',0,CAST('{"progress":null,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f50695b736809b71dd025c83afddf2c741e411',1,CAST('{"progress":99,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f50695c2f8107cb845574ac3fefe0330e1107d',0,CAST('{"progress":null,"format":1}' AS BLOB));
INSERT INTO "log" VALUES('video_18f50695c2f8107cb845574ac3fefe0330e1107d',1,CAST('{"progress":50,"format":1}' AS BLOB));
CREATE TABLE records (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, previous TEXT NOT NULL, expires REAL NOT NULL,
        fence INTEGER NOT NULL, lease REAL, data BLOB NOT NULL
    );
INSERT INTO "records" VALUES('video_18f50695b736809b71dd025c83afddf2c741e411','','',2.79835086629850101464e+09,1,NULL,CAST('{"video":{"id":"video_18f50695b736809b71dd025c83afddf2c741e411","object":"video","status":"completed","progress":100,"created_at":1798350866,"expires_at":2798350866,"completed_at":1798350866,"error":null,"model":"tiny","prompt":"a fox runs","size":"48x32","seconds":"2","duration":2.0,"fps":3,"n":1,"seed":7},"files":["2798350867-e45d0d6ca0abc821e63e3d4287ef472e.mp4"],"format":1}' AS BLOB));
INSERT INTO "records" VALUES('video_18f50695c2f8107cb845574ac3fefe0330e1107d','','',2.79835086649562263488e+09,1,1.79835087349638819698e+09,CAST('{"video":{"id":"video_18f50695c2f8107cb845574ac3fefe0330e1107d","object":"video","status":"queued","progress":0,"created_at":1798350866,"expires_at":2798350866,"completed_at":null,"error":null,"model":"tiny","prompt":"a fox runs","size":"48x32","seconds":"2","duration":2.0,"fps":3,"n":1,"seed":7},"files":[],"format":1}' AS BLOB));
CREATE TABLE work (id TEXT PRIMARY KEY REFERENCES records ON DELETE CASCADE, work BLOB NOT NULL);
INSERT INTO "work" VALUES('video_18f50695c2f8107cb845574ac3fefe0330e1107d',CAST('{"film":{"type":"Film","scene":{"prompt":"a fox runs","seed":7,"width":48,"height":32,"options":{"num_inference_steps":4},"lora_scale":1.0},"frames":6,"fps":3},"format":1}' AS BLOB));
CREATE INDEX by_expiry ON records (expires);
CREATE INDEX by_lease ON records (lease) WHERE lease IS NOT NULL;
CREATE INDEX by_owner ON records (owner, id);
COMMIT;
PRAGMA user_version = 1;
