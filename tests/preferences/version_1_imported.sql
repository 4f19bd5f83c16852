-- Release 0.2.0's import of the rows in test_migration.py, with two people to an item.
INSERT INTO "annotators" VALUES('Ann Lee',1,-4611686018427387904,NULL,NULL);
INSERT INTO "annotators" VALUES('ann lee',1,-4611686018427387904,NULL,NULL);
INSERT INTO "items" VALUES(1,'f5c40dd3d61bb2008f6d','','{"prompt": [{"role": "user", "content": "q"}], "responses": [{"message": {"role": "assistant", "content": "a"}, "finished": true}, {"message": {"role": "assistant", "content": "b"}, "finished": true}], "tools": null, "columns": {}, "conversational": false}','[]');
INSERT INTO "items" VALUES(4,'ad7605879160e8b43d98','','{"prompt": [{"role": "user", "content": "r"}], "responses": [{"message": {"role": "assistant", "content": "a"}, "finished": true}, {"message": {"role": "assistant", "content": "b"}, "finished": true}], "tools": null, "columns": {"answer": "old"}, "conversational": false}','[]');
INSERT INTO "judgments" VALUES(2,'ceee93dfa9001b90189da69736e00f0b',1,'human','Ann Lee','2026-12-31T05:03:59.311+00:00',NULL,0,NULL,'{"comparisons": [[0, 1, 1.0]], "all_bad": false, "flags": [], "written": "", "comment": ""}');
INSERT INTO "judgments" VALUES(3,'1e96d927b38f037a967c6fbb7f61d43d',1,'human','ann lee','2026-12-31T05:03:59.312+00:00',NULL,0,NULL,'{"comparisons": [[0, 1, 0.0]], "all_bad": false, "flags": [], "written": "", "comment": ""}');
INSERT INTO "judgments" VALUES(5,'c2156b84ee969ca288f75bda9d56dfbd',4,'human','','2026-12-31T05:03:59.312+00:00',NULL,0,NULL,'{"comparisons": [[0, 1, 1.0]], "all_bad": false, "flags": [], "written": "", "comment": ""}');
INSERT INTO "queue" VALUES(1,1,2);
INSERT INTO "queue" VALUES(4,4,1);
INSERT INTO "state" VALUES(1,5,'{"people_per_item": 2}',4,3);
