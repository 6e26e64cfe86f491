package test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/storetest"
)

// clusterStores are a PostgreSQL and an S3 server, on a node of the lab.
type clusterStores struct {
	postgres *storetest.Postgres
	s3       *storetest.S3
	database string
}

func (w *world) startStores(t *testing.T) (stores clusterStores) {
	const addr = "198.51.100.200"
	node, err := w.AddNode(addr)
	check(t, err)
	site := storetest.Site{Namespace: node.Namespace, Addr: addr}
	stores.postgres, err = storetest.StartPostgres(t.Context(), site)
	check(t, err)
	t.Cleanup(stores.postgres.Close)
	stores.s3, err = storetest.StartS3(t.Context(), site)
	check(t, err)
	t.Cleanup(stores.s3.Close)
	return stores
}

// giveTo has a service use those that its role can.
func (c clusterStores) giveTo(t *testing.T, s *lab.Service) {
	var postgresErr, s3Err error
	check(t, os.MkdirAll(s.Config.Dir, 0o700))
	if s.Role == pki.Monitor || s.Role == pki.Listener {
		s.Config.Storage.Postgres, postgresErr = c.postgres.ConfigIn(s.Config.Dir, cmp.Or(c.database, "firebreak"))
	}
	if s.Role == pki.Monitor || s.Role == pki.Scheduler || s.Role == pki.NodeAgent {
		s.Config.Storage.S3, s3Err = c.s3.ConfigIn(s.Config.Dir)
	}
	check(t, errors.Join(postgresErr, s3Err))
}

func (w *world) startClusterOnStores(t *testing.T, controls, hosts int) clusterStores {
	stores := w.startStores(t)
	check(t, w.startCluster(controls, hosts, func(s *lab.Service) { stores.giveTo(t, s) }))
	return stores
}

// startClusterWithTwoMonitors gives the second nothing but its certificate and the stores.
func (w *world) startClusterWithTwoMonitors(t *testing.T, controls, hosts int) clusterStores {
	const secondPort = ":7454"
	stores := w.startStores(t)
	check(t, w.startCluster(controls, hosts, func(s *lab.Service) {
		host, _, _ := strings.Cut(s.Config.Monitor, ":")
		s.Config.Monitor += "," + host + secondPort
		stores.giveTo(t, s)
	}))
	first := w.servicesIn(pki.Monitor)[0]
	second := new(*first)
	second.Config.Dir, second.Config.Listen, second.Config.UID = first.Config.Dir+"2", first.Machine.Addr+secondPort, first.Config.UID+100
	w.ok(t, "cluster", "issue", "monitor", "second", "--from", w.cluster.DataDir, "--dir", second.Config.Dir, "--host", first.Machine.Addr)
	stores.giveTo(t, second)
	check(t, second.Start(t.Context()))
	w.cluster.Services = append(w.cluster.Services, second)
	return stores
}

// noSnapshotsBelow waits until the bucket has none with a prefix.
func (c clusterStores) noSnapshotsBelow(t *testing.T, prefix string) {
	t.Helper()
	bucket, err := blob.OpenS3(t.Context(), c.s3.Config(), chunk.Area+"/")
	check(t, err)
	defer bucket.Close()
	eventually(t, func() error {
		for object, err := range bucket.List(t.Context(), "") {
			if err != nil || strings.HasPrefix(object.Key, prefix) {
				return fmt.Errorf("found %q, %w", object.Key, err)
			}
		}
		return nil
	})
}
