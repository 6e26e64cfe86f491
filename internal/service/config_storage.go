package service

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// StorageConfig is where a service keeps what outlasts its machine. By default that is in its Dir. The
// files that it names are in Dir too, since a service may see nothing else.
type StorageConfig struct {
	// Postgres is for the monitor and the listener.
	Postgres PostgresConfig `yaml:"postgres,omitempty"`
	// S3 is for the monitor, and for the durable snapshots of the scheduler and the nodeagent.
	S3 S3Config `yaml:"s3,omitempty"`
}

// PostgresConfig names a database.
type PostgresConfig = database.Postgres

// S3Config names a bucket.
type S3Config = blob.S3

// HasPostgres reports whether databases are in PostgreSQL.
func (c StorageConfig) HasPostgres() bool { return c.Postgres != PostgresConfig{} }

// HasS3 reports whether blobs are in a bucket.
func (c StorageConfig) HasS3() bool { return c.S3 != S3Config{} }

// Check says what is wrong with it, without reading a file.
func (c StorageConfig) Check() error {
	var errs []error
	if err := c.Postgres.Check(); err != nil && c.HasPostgres() {
		errs = append(errs, fmt.Errorf("storage.postgres.%w", err))
	}
	if err := c.S3.Check(); err != nil && c.HasS3() {
		errs = append(errs, fmt.Errorf("storage.s3.%w", err))
	}
	for _, file := range [][2]string{
		{"postgres.password_file", c.Postgres.PasswordFile}, {"postgres.ca_file", c.Postgres.CAFile},
		{"s3.credentials_file", c.S3.CredentialsFile}, {"s3.ca_file", c.S3.CAFile},
	} {
		if file[1] != "" && !filepath.IsLocal(file[1]) {
			errs = append(errs, fmt.Errorf("storage.%s must be relative to dir and inside it, and is %.200q", file[0], file[1]))
		}
	}
	return errors.Join(errs...)
}

// Databases returns where a service opens its own, once Dir is its working directory.
func (c StorageConfig) Databases(role pki.Role) database.Place {
	return database.Place{Dir: ".", Postgres: c.Postgres, Service: string(role)}
}

// OpenBlobs opens the directory that has a name in Dir, or else all under that name in the bucket.
func (c StorageConfig) OpenBlobs(ctx context.Context, name string) (*blob.Store, error) {
	if c.HasS3() {
		return blob.OpenS3(ctx, c.S3, name+"/")
	}
	return blob.OpenDir(name)
}
