package service

// StorageConfig is where a service keeps what outlasts its machine. By default that is in its Dir.
type StorageConfig struct {
	// Postgres is for the monitor and the listener.
	Postgres PostgresConfig `yaml:"postgres,omitempty"`
	// S3 is for those, and for the durable snapshots of the scheduler and the nodeagent.
	S3 S3Config `yaml:"s3,omitempty"`
}

// PostgresConfig names a database.
type PostgresConfig struct {
	URL string `yaml:"url,omitempty"`
}

// S3Config names a bucket.
type S3Config struct {
	Endpoint string `yaml:"endpoint,omitempty"`
	Bucket   string `yaml:"bucket,omitempty"`
}
