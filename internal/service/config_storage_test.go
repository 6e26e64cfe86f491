package service

import (
	"fmt"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestTheStorageIsChecked(t *testing.T) {
	const s3 = "s3: {endpoint: 'https://s3.test:8333', bucket: firebreak, credentials_file: key"
	for text, want := range map[string]string{
		"":                       "<nil>",
		s3 + ", prefix: a/b/}":   "<nil>",
		s3 + ", prefix: a}":      "storage.s3.prefix must",
		s3 + "/../../key}":       "storage.s3.credentials_file must be relative to dir",
		"s3: {bucket: b}":        "storage.s3.endpoint must",
		"postgres: {ca_file: a}": "storage.postgres.url must be like",
		"s3: {endpoint: 'https://a:hunter2@s3.test'}":                   "storage.s3.endpoint must",
		"s3: {endpoint: 'https://s3.test', bucket: firebreak}":          "storage.s3.credentials_file is required",
		"postgres: {url: 'postgres://u@a:1,b:2/d?sslmode=disable'}":     "<nil>",
		"postgres: {url: 'postgres://db.test/d'}":                       "storage.postgres.url must be like",
		"postgres: {url: 'postgres://u:hunter2@db.test/d'}":             "put that in password_file",
		"postgres: {url: 'postgres://u@db.test/d?password=hunter2'}":    "put that in password_file",
		"postgres: {url: 'postgres://u@db.test/d', connections: 1}":     "storage.postgres.connections must",
		"postgres: {url: 'postgres://u@db.test/d', password_file: /pw}": "storage.postgres.password_file must be relative to dir",
	} {
		var config StorageConfig
		testenv.Check(t, yaml.Unmarshal([]byte(text), &config))
		if got := fmt.Sprint(config.Check()); !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
