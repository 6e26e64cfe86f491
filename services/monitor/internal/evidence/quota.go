package evidence

import (
	"context"
	"database/sql"
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

const (
	// closingCursor is the event with which a scheduler began to close the engagement.
	closingCursor = "closing"
	// A leaf gains at most so much over the event that was sent: its id and the framing of three names, and for each body a hash.
	leafOverhead, bodyOverhead = 20, 68
)

// charge is the most that events add to their log, or 0 if they are taken whatever the quota.
func (b Batch) charge(head Head, events []*firebreakv1.Event) (bytes int64) {
	if head.Sealed || b.Log.IsAudit() || b.From(pki.Scheduler) || b.From(pki.Monitor) {
		return 0
	}
	for _, e := range events {
		bytes += int64(proto.Size(e) + len(b.Log.Tenant) + len(b.Log.Engagement) + len(b.Producer) + leafOverhead + bodyOverhead*len(e.GetBodies()))
	}
	return bytes
}

// checkQuota is exact under the tenant's lock. An engagement that is closing is let off: its VMs are being destroyed, and
// what its hosts have recorded must be in the log before that is sealed.
func checkQuota(ctx context.Context, from Querier, log LogName, charge int64) error {
	if charge == 0 {
		return nil
	}
	var quota, used int64
	err := from.QueryRowContext(ctx, "SELECT quota, (SELECT CAST(coalesce(sum(bytes), 0) AS BIGINT) FROM logs WHERE tenant = name) FROM tenants WHERE name = ? AND quota > 0",
		log.Tenant).Scan(&quota, &used)
	if errors.Is(err, sql.ErrNoRows) || (err == nil && used+charge <= quota) {
		return nil
	} else if err != nil {
		return err
	}
	if closing, err := CursorIn(ctx, from, log, closingCursor); err != nil || closing > 0 {
		return err
	}
	return status.Errorf(codes.ResourceExhausted, "the tenant has reached its evidence quota of %d MiB; raise evidence_mib, or redact some bodies", quota>>20)
}

// SetQuotas takes every tenant's, in bytes. They are stored, so they hold while etcd is away.
func (s *Store) SetQuotas(ctx context.Context, quotas map[string]int64) error {
	had := map[string]int64{}
	var tenant string
	var quota int64
	if err := each(ctx, s.db.Reader, "SELECT name, quota FROM tenants WHERE quota > 0", nil, []any{&tenant, &quota}, func() { had[tenant] = quota }); err != nil {
		return err
	}
	var errs []error
	for _, tenants := range []map[string]int64{quotas, had} {
		for tenant := range tenants {
			if had[tenant] != quotas[tenant] {
				had[tenant] = quotas[tenant]
				errs = append(errs, s.change(ctx, stmt("INSERT INTO tenants (name, quota) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET quota = excluded.quota", tenant, quotas[tenant])))
			}
		}
	}
	return errors.Join(errs...)
}

// Measure returns what counts against a tenant's quota, by engagement.
func (s *Store) Measure(ctx context.Context, tenant string) (map[string]*meshv1.Stored, error) {
	all := map[string]*meshv1.Stored{}
	var name string
	var records, bytes uint64
	return all, each(ctx, s.db.Reader, "SELECT engagement, size, bytes FROM logs WHERE tenant = ? AND size > 0", []any{tenant}, []any{&name, &records, &bytes}, func() {
		name = strings.TrimSuffix(name, "/late")
		all[name] = &meshv1.Stored{Records: all[name].GetRecords() + records, Bytes: all[name].GetBytes() + bytes}
	})
}
