-- A state file of format 1. Every later release must open it; never edit it.
BEGIN TRANSACTION;
CREATE TABLE journal (seq INTEGER PRIMARY KEY, event TEXT NOT NULL);
INSERT INTO "journal" VALUES(1,'{"time": "2026-12-25T06:21:43.609313+00:00", "event": "plugged", "device": "tap00000001-00", "ifindex": 7, "port_id": "00000001-0000-0000-0000-000000000000", "reason": "added", "server_id": "5e7f0000-0000-4000-8000-000000000001"}');
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "meta" VALUES('space','boot');
CREATE TABLE ports (device TEXT PRIMARY KEY, state TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "ports" VALUES('"tap00000001-00"','{"bound": true, "port": {"id": "00000001-0000-0000-0000-000000000000", "network_id": "9d1f0c55-0000-4000-8000-000000000000", "device_id": "5e7f0000-0000-4000-8000-000000000001", "device_owner": "compute:nova", "admin_state_up": true, "mtu": 1450}, "ifindex": 7, "stale": false, "plugged": true, "owed": null, "attached": true, "wired": true, "failed": false}');
INSERT INTO "ports" VALUES('"tap\udcff''"','{"bound": false, "port": null, "ifindex": 8, "stale": false, "plugged": false, "owed": "added", "attached": false, "wired": {"id": "00000002-0000-0000-0000-000000000000", "network_id": "9d1f0c55-0000-4000-8000-000000000000", "device_id": "", "device_owner": "", "admin_state_up": true, "mtu": null}, "failed": true}');
CREATE TABLE sinks (name TEXT PRIMARY KEY, seq INTEGER NOT NULL, held TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "sinks" VALUES('"events"',1,'[]');
COMMIT;
PRAGMA application_id = 1278366531;
PRAGMA user_version = 1;
