package evidence

import (
	"context"
	"database/sql"
	"errors"

	"github.com/firebreak-dev/firebreak/internal/bundle"
)

// A purge is Condemn, then Release on every monitor, then Purge. Each is safe to repeat.

// ofTenant is the condition for a tenant's logs and its audit log, given its name.
const ofTenant = "(tenant = ?1 OR (tenant = '" + bundle.AuditTenant + "' AND engagement IN (?1, ?1 || '/late')))"

// dropEvents is how many one transaction deletes, so that other tenants' writes come between.
const dropEvents = 4096

func condemn(tenant string) statement {
	return stmt("INSERT INTO tenants (name, purged) VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET purged = 1, term = tenants.term + 1", tenant)
}

// Condemn has a tenant's logs read as empty, and take nothing more.
func (s *Store) Condemn(ctx context.Context, tenant string) error {
	return s.db.WriteLocked(ctx, tenantLock+tenant, func(ctx context.Context, tx *sql.Tx) error {
		return run(ctx, tx, condemn(tenant), stmt("UPDATE logs SET size = 0, checkpoint = '' WHERE "+ofTenant, tenant))
	})
}

// Release returns once this monitor is writing nothing of a condemned tenant's, so that no blob comes after the purge.
func (s *Store) Release(ctx context.Context, tenant string) error {
	if t := s.Held(LogName{Tenant: tenant}); t != nil {
		s.end(t)
	}
	return s.seat.rested.Until(ctx, func() bool {
		s.seat.mu.Lock()
		defer s.seat.mu.Unlock()
		return s.seat.writes[tenant] == 0
	})
}

// Purge removes all of a condemned tenant but its name.
func (s *Store) Purge(ctx context.Context, tenant string) error {
	if _, err := readPost(ctx, s.db.Reader, tenant); !errors.Is(err, ErrPurged) {
		return errors.Join(errors.New("the tenant has not been condemned"), err)
	}
	staged, err := s.logsWhere(ctx, isStaged)
	for _, log := range staged {
		if unstaged(log).Owner() == tenant {
			err = s.abandonLoads(ctx, "")
			break
		}
	}
	if err != nil {
		return err
	}
	logs, err := s.logsWhere(ctx, ofTenant, tenant)
	for i := 0; err == nil && i < len(logs); i++ {
		err = s.drop(ctx, logs[i])
	}
	if err == nil {
		err = s.change(ctx, stmt("DELETE FROM messages WHERE tenant = ?", tenant), stmt("UPDATE storage SET generation = generation + 1"))
	}
	if err != nil {
		return err
	}
	if err := errors.Join(s.blobs.DeletePrefix(ctx, tenant+"/"), s.blobs.DeletePrefix(ctx, blobsOf(LogName{bundle.AuditTenant, tenant}))); err != nil {
		return blobError(err)
	}
	return s.db.Scrub(ctx)
}

func (s *Store) logsWhere(ctx context.Context, condition string, args ...any) (logs []LogName, err error) {
	var log LogName
	err = each(ctx, s.db.Reader, "SELECT tenant, engagement FROM logs WHERE "+condition, args, []any{&log.Tenant, &log.Engagement}, func() { logs = append(logs, log) })
	return logs, err
}

// drop deletes the rows of a log that nobody writes.
func (s *Store) drop(ctx context.Context, log LogName) error {
	var last int64
	err := s.db.Reader.QueryRowContext(ctx, "SELECT coalesce(max(id), 0) FROM events WHERE "+inLog, log.Tenant, log.Engagement).Scan(&last)
	for ; err == nil && last > dropEvents; last -= dropEvents {
		err = errors.Join(s.change(ctx, stmt("DELETE FROM events WHERE "+inLog+" AND id > ?", log.Tenant, log.Engagement, last-dropEvents)), ctx.Err())
	}
	if err != nil {
		return err
	}
	return s.change(ctx, dropping(log)...)
}

func dropping(log LogName) (changes []statement) {
	for _, table := range []string{"events", "bodies", "streams", "duties", "cursors"} {
		changes = append(changes, stmt("DELETE FROM "+table+" WHERE "+inLog, log.Tenant, log.Engagement))
	}
	return append(changes, stmt("DELETE FROM logs WHERE tenant = ? AND engagement = ?", log.Tenant, log.Engagement))
}
