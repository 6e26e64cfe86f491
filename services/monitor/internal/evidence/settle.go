package evidence

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"slices"

	"golang.org/x/mod/sumdb/note"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/firebreak-dev/firebreak/internal/bundle"
)

// maxMerged bounds the events that an audit log may have had before a load. A new cluster's has a few.
const maxMerged = 10_000

// checkRoom refuses a dump's log that would replace one, or bring a purged tenant back.
func checkRoom(ctx context.Context, from Querier, log LogName) error {
	if _, err := readPost(ctx, from, log.Owner()); errors.Is(err, ErrPurged) {
		return status.Errorf(codes.FailedPrecondition, "the dump has evidence of %s, which has been purged here; restore into an empty cluster", log.Owner())
	} else if err != nil {
		return err
	}
	t, err := openTree(ctx, from, log)
	if err == nil && t.size > 0 && (!log.IsAudit() || t.size > maxMerged) {
		return status.Errorf(codes.FailedPrecondition, "there is evidence of %s/%s already; restore into an empty cluster", log.Tenant, log.Engagement)
	}
	return err
}

// settle is a load's last transaction.
func (l *loader) settle(ctx context.Context, tx *sql.Tx) error {
	s, tenants := l.store, slices.Clone(l.purged)
	for _, log := range l.order {
		tenants = append(tenants, log.Owner())
	}
	if err := s.db.Lock(ctx, tx, keysLock); err != nil {
		return err
	}
	for _, tenant := range slices.Compact(slices.Sorted(slices.Values(tenants))) {
		if err := s.db.Lock(ctx, tx, tenantLock+tenant); err != nil {
			return err
		}
		// In a new term its writer looks for the logs' duties and readers.
		if err := run(ctx, tx, stmt("INSERT INTO tenants (name) VALUES (?) ON CONFLICT (name) DO UPDATE SET term = tenants.term + 1", tenant)); err != nil {
			return err
		}
	}
	key, err := l.settleKeys(ctx, tx)
	for i := 0; err == nil && i < len(l.order); i++ {
		err = l.settleLog(ctx, tx, l.order[i], key)
	}
	for i := 0; err == nil && i < len(l.purged); i++ {
		var inUse bool
		if err = tx.QueryRowContext(ctx, "SELECT EXISTS (SELECT 1 FROM logs WHERE tenant = ? AND size > 0)", l.purged[i]).Scan(&inUse); inUse {
			return status.Errorf(codes.FailedPrecondition, "there is evidence of %s, which the dump says was purged; restore into an empty cluster", l.purged[i])
		} else if err == nil {
			err = run(ctx, tx, condemn(l.purged[i]))
		}
	}
	if err != nil {
		return err
	}
	return run(ctx, tx, stmt("UPDATE storage SET loading = '', generation = generation + 1"))
}

// settleKeys loses none: whoever has pinned one of the dump's, or one of the store's own, can verify what is signed next.
func (l *loader) settleKeys(ctx context.Context, tx *sql.Tx) (note.Signer, error) {
	own, _, err := l.store.readKey(ctx, tx)
	if err != nil {
		return nil, err
	}
	if own.Public != l.pair.Public && !slices.ContainsFunc(own.Handovers, func(h bundle.Handover) bool { return h.From == l.pair.Public }) {
		if err := l.store.handOver(ctx, tx, l.pair); err != nil {
			return nil, err
		}
	}
	for _, h := range l.key.Handovers {
		if err := run(ctx, tx, stmt("INSERT INTO signing_keys (public_key, successor, signature) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", h.From, h.To, h.Signature)); err != nil {
			return nil, err
		}
	}
	key, _, err := l.store.readKey(ctx, tx)
	if err == nil && len(key.Handovers) > bundle.MaxHandovers {
		return nil, status.Errorf(codes.FailedPrecondition, "there would be more than %d earlier signing keys", bundle.MaxHandovers)
	}
	return key.Signer, err
}

func (l *loader) settleLog(ctx context.Context, tx *sql.Tx, log LogName, key note.Signer) error {
	if err := checkRoom(ctx, tx, log); err != nil {
		return err
	}
	// Only an audit log can have these.
	var own []row
	for r, err := range (selection{from: tx, log: log, span: Span{1, maxMerged}}).rows(ctx) {
		if err != nil {
			return err
		}
		own = append(own, r)
	}
	dumped, staged := l.logs[log], l.staged(log)
	changes := append(dropping(log), stmt("UPDATE logs SET tenant = ?, bytes = ? WHERE tenant = ? AND engagement = ?", log.Tenant, dumped.GetBytes(), staged.Tenant, staged.Engagement))
	var name string
	var next uint64
	err := each(ctx, tx, "SELECT name, next_sequence FROM streams WHERE "+inLog, []any{log.Tenant, log.Engagement}, []any{&name, &next}, func() {
		changes = append(changes, advanceStream(log, name, next))
	})
	if err != nil {
		return err
	}
	for name, next := range dumped.GetStreams() {
		changes = append(changes, advanceStream(log, name, next))
	}
	for name, id := range dumped.GetCursors() {
		changes = append(changes, stmt("INSERT INTO cursors (log, name, id) VALUES ("+logID+", ?, ?)", log.Tenant, log.Engagement, name, id))
	}
	for _, id := range dumped.GetDuties() {
		changes = append(changes, addDuty(log, id))
	}
	for _, letter := range l.letters[log] {
		changes = append(changes, addLetter(log, letter))
	}
	if err := run(ctx, tx, changes...); err != nil || len(own) == 0 {
		return err
	}
	return l.store.merge(ctx, tx, log, own, key)
}

// merge puts what a log had before a load after what it has now, but for what is in both.
func (s *Store) merge(ctx context.Context, tx *sql.Tx, log LogName, own []row, key note.Signer) error {
	for r, err := range (selection{from: tx, log: log, span: Span{1, uint64(len(own))}}).rows(ctx) {
		if err != nil {
			return err
		} else if !bytes.Equal(r.leaf, own[0].leaf) {
			break
		}
		own = own[1:]
	}
	t, err := openTree(ctx, tx, log)
	if err != nil {
		return err
	}
	for _, r := range own {
		r.event.Id = uint64(t.size) + 1
		leaf, errLeaf := proto.MarshalOptions{Deterministic: true}.Marshal(r.event)
		at, errPlaces := layoutOf(r.event, r.places)
		if err := errors.Join(errLeaf, errPlaces, t.addLeaf(leaf, at)); err != nil {
			return err
		}
	}
	return s.extend(ctx, tx, t, key)
}
