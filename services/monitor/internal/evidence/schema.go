package evidence

import "github.com/firebreak-dev/firebreak/internal/database"

// migrations each make the next format, from an empty database on.
var migrations = []database.Migration{
	database.Portable(schema), database.Portable("ALTER TABLE events ADD COLUMN places BLOB;"), database.Portable(progressSchema), database.Portable(sharingSchema),
}

// A leaf is an event without the data of its bodies, which it names by hash. Hashes are the nodes
// of the tree that this leaf completed, its own first.
const schema = `
CREATE TABLE logs (
	id INTEGER PRIMARY KEY,
	tenant TEXT NOT NULL,
	engagement TEXT NOT NULL,
	size INTEGER NOT NULL DEFAULT 0,
	checkpoint TEXT NOT NULL DEFAULT '',
	UNIQUE (tenant, engagement)
);
CREATE TABLE events (
	log INTEGER NOT NULL REFERENCES logs,
	id INTEGER NOT NULL,
	leaf BLOB NOT NULL,
	hashes BLOB NOT NULL,
	PRIMARY KEY (log, id)
) WITHOUT ROWID;
CREATE TABLE bodies (
	log INTEGER NOT NULL REFERENCES logs,
	sha256 TEXT NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (log, sha256)
);
CREATE TABLE streams (
	log INTEGER NOT NULL REFERENCES logs,
	name TEXT NOT NULL,
	next_sequence INTEGER NOT NULL,
	PRIMARY KEY (log, name)
) WITHOUT ROWID;
`

// A log's bytes are those of its leaves and of the bodies that it still has, or -1 until they have been counted. A tenant's term
// grows whenever its writer must start afresh. Storage has one row, whose generation grows whenever a log is removed or replaced.
// Messages are the webhooks' outbox. Times are Unix milliseconds.
const sharingSchema = `
ALTER TABLE logs ADD COLUMN bytes INTEGER NOT NULL DEFAULT 0;
UPDATE logs SET bytes = -1;
CREATE TABLE storage (
	id TEXT NOT NULL DEFAULT '',
	admitted INTEGER NOT NULL,
	generation INTEGER NOT NULL DEFAULT 0,
	dumping_until INTEGER NOT NULL DEFAULT 0,
	loading TEXT NOT NULL DEFAULT ''
);
INSERT INTO storage (admitted) SELECT count(*) FROM logs;
CREATE TABLE monitors (
	id TEXT NOT NULL PRIMARY KEY,
	address TEXT NOT NULL,
	beats INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE tenants (
	name TEXT NOT NULL PRIMARY KEY,
	writer TEXT NOT NULL DEFAULT '',
	term INTEGER NOT NULL DEFAULT 0,
	quota INTEGER NOT NULL DEFAULT 0,
	purged INTEGER NOT NULL DEFAULT 0
);
INSERT INTO tenants (name) SELECT DISTINCT tenant FROM logs;
CREATE TABLE signing_keys (
	public_key TEXT NOT NULL PRIMARY KEY,
	sealed BLOB,
	successor TEXT NOT NULL DEFAULT '',
	signature BLOB
);
CREATE TABLE messages (
	number INTEGER PRIMARY KEY,
	id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, engagement TEXT NOT NULL, webhook TEXT NOT NULL, kind TEXT NOT NULL,
	folding INTEGER NOT NULL, attempts INTEGER NOT NULL, due INTEGER NOT NULL, deadline INTEGER NOT NULL, content BLOB NOT NULL
);
CREATE INDEX messages_due ON messages (tenant, engagement, webhook, due);
CREATE INDEX messages_folding ON messages (tenant, engagement, webhook, kind) WHERE folding = 1;
`
