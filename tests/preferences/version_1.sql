-- A store as version 1 wrote it. Every later release must open it, so this file never changes.
BEGIN TRANSACTION;
CREATE TABLE align_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT align_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "align_version" VALUES('1');
CREATE TABLE annotators (
	name TEXT NOT NULL,
	done INTEGER NOT NULL,
	next_place INTEGER NOT NULL,
	held INTEGER,
	held_until DOUBLE,
	PRIMARY KEY (name)
);
INSERT INTO "annotators" VALUES('one',1,-4611686018427387904,NULL,NULL);
CREATE TABLE items (
	number INTEGER NOT NULL,
	id TEXT NOT NULL,
	collection TEXT NOT NULL,
	content TEXT NOT NULL,
	origins TEXT NOT NULL,
	PRIMARY KEY (number),
	UNIQUE (id)
);
INSERT INTO "items" VALUES(1,'sky','','{"prompt": [{"role": "user", "content": "sky"}], "responses": [{"message": {"role": "assistant", "content": "blue"}, "finished": true}, {"message": {"role": "assistant", "content": "green"}, "finished": true}, {"message": {"role": "assistant", "content": "red"}, "finished": true}], "tools": null, "conversational": false}','[{"model": "m", "temperature": 1.0}, {"model": "m", "temperature": 1.0}, {"model": "m", "temperature": 1.0}]');
INSERT INTO "items" VALUES(2,'sea','trial','{"prompt": [{"role": "user", "content": "sea"}], "responses": [{"message": {"role": "assistant", "content": "a"}, "finished": true}, {"message": {"role": "assistant", "content": "b"}, "finished": true}], "tools": null, "conversational": false}','[]');
CREATE TABLE judgments (
	number INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	item INTEGER NOT NULL,
	kind TEXT NOT NULL,
	annotator TEXT NOT NULL,
	at TEXT NOT NULL,
	seconds DOUBLE,
	skipped BOOLEAN NOT NULL,
	shown TEXT,
	answer TEXT NOT NULL,
	PRIMARY KEY (number),
	UNIQUE ("key"),
	FOREIGN KEY(item) REFERENCES items (number)
);
INSERT INTO "judgments" VALUES(3,'k1',1,'human','one','2026-01-01T09:00:00.000+00:00',9.0,0,'[2, 0, 1]','{"comparisons": [[0, 1, 0.0], [0, 2, 0.0], [1, 2, 0.0]], "all_bad": false, "flags": [], "written": "", "comment": ""}');
INSERT INTO "judgments" VALUES(4,'k2',1,'human','one','2026-01-01T09:01:00.000+00:00',4.5,0,'[2, 0, 1]','{"comparisons": [[0, 1, 1.0], [0, 2, 1.0], [1, 2, 0.5]], "all_bad": false, "flags": [[2, "untrue"]], "written": "", "comment": ""}');
CREATE TABLE queue (
	item INTEGER NOT NULL,
	place INTEGER NOT NULL,
	votes INTEGER NOT NULL,
	PRIMARY KEY (item),
	FOREIGN KEY(item) REFERENCES items (number),
	UNIQUE (place)
);
INSERT INTO "queue" VALUES(1,1,1);
INSERT INTO "queue" VALUES(2,-4611686018427387902,0);
CREATE TABLE state (
	id INTEGER NOT NULL,
	latest INTEGER NOT NULL,
	"plan" TEXT NOT NULL,
	needed INTEGER NOT NULL,
	collected INTEGER NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "state" VALUES(1,4,'{"people_per_item": 2}',4,1);
CREATE INDEX judgments_by_item ON judgments (item);
CREATE INDEX judgments_by_voter ON judgments (kind, annotator, item);
CREATE TRIGGER judgments_no_update BEFORE update ON judgments FOR EACH ROW BEGIN SELECT RAISE(ABORT, 'judgments are append-only'); END;
CREATE TRIGGER judgments_no_delete BEFORE delete ON judgments FOR EACH ROW BEGIN SELECT RAISE(ABORT, 'judgments are append-only'); END;
COMMIT;
