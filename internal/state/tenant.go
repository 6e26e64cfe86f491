package state

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// ErrPurging is for all that is asked in a tenant whose purge has begun.
func ErrPurging(tenant string) error {
	return status.Errorf(codes.FailedPrecondition, "the tenant %q is being purged", tenant)
}

// ReadLiveTenant is Tenants.Read for a transaction that adds something to a tenant. It refuses one that is being purged.
func (s *Store) ReadLiveTenant(tx *Tx, name string) (*firebreakv1.Tenant, error) {
	tenant, err := s.Tenants.Read(tx, Key{name})
	if tenant.GetPurging() {
		return nil, ErrPurging(name)
	}
	return tenant, err
}

// EraseTenant removes all that is keyed by a tenant, but for its halts, which have a mirror to go through.
func (s *Store) EraseTenant(tx *Tx, tenant string) {
	for _, table := range []interface {
		Erase(*Tx, Key)
		EraseAll(*Tx, Key)
	}{
		s.Tenants, s.Tokens, s.Engagements, s.Templates, s.Sandboxes, s.Snapshots, s.SnapshotNames, s.Requests, s.Exits, s.Images, s.ImageBakes,
		s.Secrets, s.Authorities, s.Ledgers, s.Dockets, s.Holds, s.HoldContents, s.Routes, s.Branches, s.Sets,
		s.Networks, s.Usage, s.Allowances, s.Admissions, s.Proposals, s.Unsettled, s.Folders, s.Weights,
	} {
		table.Erase(tx, Key{tenant})
		table.EraseAll(tx, Key{tenant})
	}
}
