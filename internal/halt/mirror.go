package halt

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// pollInterval is how often etcd is asked though no change was signalled.
	pollInterval = time.Second
	etcdTimeout  = 3 * time.Second
)

// A Mirror has the halts in etcd, and those that this service has been told of and etcd may lack. It keeps
// both on its disk. A nil Mirror has none.
type Mirror struct {
	store *state.Store
	dir   string
	// adopting, if set, is shown what etcd has before anything goes by that.
	adopting func(context.Context, *View)

	view    atomic.Pointer[View]
	changed wait.Signal
	// loading is a lock, and revision is that of the last load.
	loading  chan struct{}
	revision atomic.Int64

	mu               sync.Mutex
	stored, unstored []*meshv1.HaltRecord

	saving sync.Mutex
	saved  *View

	absences absences
}

// OpenMirror starts from what the last one left in a directory. Sync it before relying on it.
func OpenMirror(store *state.Store, dir string) (*Mirror, error) {
	file, err := readFile(filepath.Join(dir, mirrorFile))
	if err != nil {
		return nil, err
	}
	m := &Mirror{store: store, dir: dir, loading: make(chan struct{}, 1), stored: file.GetRecords(), unstored: file.GetUnstored()}
	m.revision.Store(-1)
	m.publish()
	m.saved = m.View()
	return m, nil
}

// View returns the halts as they are now known.
func (m *Mirror) View() *View {
	if m == nil {
		return nil
	}
	return m.view.Load()
}

// Changed returns a channel that is closed when the view next changes.
func (m *Mirror) Changed() <-chan struct{} {
	if m == nil {
		return nil
	}
	return m.changed.Next()
}

// publish needs the lock.
func (m *Mirror) publish() {
	m.view.Store(NewView(slices.Concat(m.stored, m.unstored)...))
	m.changed.Notify()
}

// take puts a halt in force at once, unless it is known, as one that has been lifted is.
func (m *Mirror) take(r *meshv1.HaltRecord) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.View().byName[nameOf(r)] == nil {
		m.unstored = append(m.unstored, r)
		m.publish()
	}
}

// Sync returns once the view has all that etcd had when it was called.
func (m *Mirror) Sync(ctx context.Context) error {
	if m == nil {
		return nil
	}
	revision, err := m.store.HaltChanges.Revision(ctx, state.HaltChangesKey)
	if err != nil {
		return err
	}
	if m.absences.noteContact(); revision == m.revision.Load() {
		return nil
	}
	select {
	case m.loading <- struct{}{}:
		defer func() { <-m.loading }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if revision == m.revision.Load() {
		return nil
	}
	records, err := m.store.Halts.All(ctx, nil)
	if err != nil {
		return err
	}
	known := NewView(records...)
	if m.adopting != nil {
		m.adopting(ctx, known)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.EqualFunc(records, m.stored, func(a, b *meshv1.HaltRecord) bool { return proto.Equal(a, b) }) {
		m.stored = records
		m.unstored = slices.DeleteFunc(slices.Clone(m.unstored), func(r *meshv1.HaltRecord) bool { return known.byName[nameOf(r)] != nil })
		m.publish()
	}
	m.revision.Store(revision)
	return nil
}

// Confirmed is Sync and then View.
func (m *Mirror) Confirmed(ctx context.Context) (*View, error) {
	err := m.Sync(ctx)
	return m.View(), err
}

// Check returns why nothing may be started in a scope, or nil.
func (m *Mirror) Check(ctx context.Context, s Scope) error {
	if err := m.Sync(ctx); err != nil {
		return err
	}
	return m.View().Refusal(s)
}

// Until returns a context that also ends once a scope is halted, with the Error as its cause.
func (m *Mirror) Until(ctx context.Context, s Scope) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	check := func() <-chan struct{} {
		changed := m.Changed()
		if err := m.View().Refusal(s); err != nil {
			cancel(err)
		}
		return changed
	}
	changed := check()
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-changed:
				changed = check()
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

func (m *Mirror) pending() []*meshv1.HaltRecord {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.unstored)
}

// save puts the view on disk.
func (m *Mirror) save() error {
	m.saving.Lock()
	defer m.saving.Unlock()
	m.mu.Lock()
	view, file := m.View(), &meshv1.HaltFile{Records: m.stored, Unstored: m.unstored}
	m.mu.Unlock()
	if view == m.saved {
		return nil
	}
	err := writeFile(filepath.Join(m.dir, mirrorFile), file)
	if err == nil {
		m.saved = view
	}
	return err
}

// change is a transaction on the halts.
func (m *Mirror) change(ctx context.Context, f func(*state.Tx) (changed bool, err error)) error {
	return m.store.Transact(ctx, func(tx *state.Tx) error {
		changed, err := f(tx)
		if changed {
			m.store.HaltChanges.Write(tx, state.HaltChangesKey, &emptypb.Empty{})
		}
		return err
	})
}

// probe returns nil if etcd takes writes.
func (m *Mirror) probe(ctx context.Context) error {
	return m.change(ctx, func(*state.Tx) (bool, error) { return true, nil })
}

// create stores a halt unless etcd has it, in force or lifted.
func (m *Mirror) create(ctx context.Context, r *meshv1.HaltRecord) error {
	return m.change(ctx, func(tx *state.Tx) (bool, error) {
		if _, err := m.store.Halts.Read(tx, keyOf(r)); !state.IsNotFound(err) {
			return false, err
		}
		m.store.Halts.Write(tx, keyOf(r), r)
		return true, nil
	})
}

func (m *Mirror) storePending(ctx context.Context) error {
	for _, r := range m.pending() {
		if err := m.create(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// Forget removes from etcd the records that nothing needs any more.
func (m *Mirror) Forget(ctx context.Context, spent func(*meshv1.HaltRecord) bool) error {
	records := slices.DeleteFunc(slices.Clone(m.View().records), func(r *meshv1.HaltRecord) bool { return !spent(r) })
	for batch := range slices.Chunk(records, 100) {
		err := m.change(ctx, func(tx *state.Tx) (bool, error) {
			for _, r := range batch {
				m.store.Halts.Erase(tx, keyOf(r))
			}
			return true, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Keep follows etcd, and gives it the halts that it lacks, until ctx ends.
func (m *Mirror) Keep(ctx context.Context) {
	changes := m.store.HaltChanges.Changes(ctx, state.HaltChangesKey)
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for failing := false; ; {
		bounded, cancel := context.WithTimeout(ctx, etcdTimeout)
		if m.Sync(bounded) == nil { // Whoever needs the view confirmed says so if it is not.
			_ = m.storePending(bounded)
		}
		cancel()
		err := m.save()
		if err != nil && !failing {
			slog.Warn("cannot keep halts on disk", "error", err)
		}
		failing = err != nil
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-ticker.C:
		}
	}
}
