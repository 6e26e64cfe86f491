package state

import (
	"cmp"
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

const (
	secretMarks = "secret-marks"
	locks       = "locks"
	// lockSeconds is how long a lock outlasts a holder that has died.
	lockSeconds = 30
)

// Only is the key of the one entry in Trust, Sealing and Restoring.
var Only = Key{"only"}

// TrustReports has what each member trusts, by role and instance.
func (s *Store) TrustReports() Table[*meshv1.TrustReport] {
	return newTable[*meshv1.TrustReport](s.cache, "trust-reports", "member")
}

// Sealing says which sealing keys are in use.
func (s *Store) Sealing() Table[*meshv1.SealingRecord] {
	return newTable[*meshv1.SealingRecord](s.cache, "sealing", "record")
}

// Keepers has an entry, on its lease, for each scheduler's process.
func (s *Store) Keepers() Table[*meshv1.KeeperRecord] {
	return newTable[*meshv1.KeeperRecord](s.cache, "keepers", "scheduler")
}

// Restoring has an entry while a backup is part restored.
func (s *Store) Restoring() Table[*meshv1.RestoreProgress] {
	return newTable[*meshv1.RestoreProgress](s.cache, "restoring", "restore")
}

// MarkSecrets gives a mark to each secret that an earlier version stored without one.
func (s *Store) MarkSecrets(ctx context.Context) error {
	names, err := s.Secrets.Names(ctx, nil)
	marked, marksErr := s.Secrets.Revisions(ctx, nil)
	if err := cmp.Or(err, marksErr); err != nil {
		return err
	}
	for name := range names {
		if marked[name] != 0 {
			continue
		}
		exists := clientv3.Compare(clientv3.CreateRevision(s.Secrets.prefix+name), ">", 0)
		if _, err := s.cache.commit(ctx, []clientv3.Cmp{exists}, clientv3.OpPut(s.Secrets.marks+name, "")); err != nil {
			return err
		}
	}
	return nil
}
