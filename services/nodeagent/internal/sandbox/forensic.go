package sandbox

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// A host takes forensic snapshots by itself, with no scheduler and no etcd. So unlike any other, such a
// snapshot comes before its record. Until etcd has that, it is a file in unfiledDir.

const (
	unfiledDir = "forensic"
	// forensicWorkers is how many are taken at once.
	forensicWorkers = 4
	filingTimeout   = 3 * time.Second
)

type forensics struct {
	workers chan struct{} // A semaphore.
	filing  sync.Mutex

	mu sync.Mutex
	// tries are by the snapshot's id, for as long as their halt is in force.
	tries map[string]try
}

type try struct {
	halt, sandbox string
	over          bool
	err           error
}

func (f *forensics) get(id string) (try, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	t, begun := f.tries[id]
	return t, begun
}

func (f *forensics) put(id string, t try) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.tries[id] = t
}

func (s *Sandbox) forensicID(r *meshv1.HaltRecord) string {
	return fmt.Sprintf("snap-%.8x", sha256.Sum256([]byte(r.GetHalt().GetId()+"/"+s.vm)))
}

// unpreserved returns the halts whose snapshot of it is still to come.
func (s *Sandbox) unpreserved(view *halt.View) []*meshv1.HaltRecord {
	return slices.DeleteFunc(view.Covering(s.scope()), func(r *meshv1.HaltRecord) bool {
		t, _ := s.set.forensics.get(s.forensicID(r))
		return !r.GetSnapshot() || t.over
	})
}

func (s *Sandbox) preserve(r *meshv1.HaltRecord) {
	id, t := s.forensicID(r), try{halt: r.GetHalt().GetId(), sandbox: s.ID()}
	s.set.forensics.put(id, t)
	if t.err = s.takeForensic(id, r.GetHalt()); t.err != nil {
		detail := &firebreakv1.Event_Snapshot{Snapshot: &firebreakv1.SnapshotDetail{Id: id, Node: s.set.Node}}
		s.Append(&firebreakv1.Event{Kind: "snapshot.fail", Reason: strings.ToValidUTF8(status.Convert(t.err).Message(), "?"), Detail: detail})
	}
	t.over = true
	s.set.forensics.put(id, t)
}

func (s *Sandbox) takeForensic(id string, h *firebreakv1.Halt) error {
	if earlier := s.set.Host.Snapshots.Hold(id); earlier != nil {
		earlier.Release()
		return nil
	}
	for !s.started() {
		if s.dormant.Load() || !wait.Sleep(s.ctx, 20*time.Millisecond) {
			return errors.New("its VM is not running")
		}
	}
	if err := s.obey(); err != nil {
		return err
	}
	select {
	case s.set.forensics.workers <- struct{}{}:
		defer func() { <-s.set.forensics.workers }()
	case <-s.ctx.Done():
		return context.Cause(s.ctx)
	}
	who := s.record.GetSandbox()
	record, err := proto.Marshal(&meshv1.SnapshotRecord{
		Purpose: meshv1.Purpose_PURPOSE_FORENSIC, Template: s.record.GetTemplate(), Actor: h.GetActor(), Vm: s.vm,
		Snapshot: &firebreakv1.Snapshot{
			Id: id, Tenant: who.GetTenant(), Engagement: who.GetEngagement(), Sandbox: who.GetId(), Lineage: who.GetLineage(), Template: who.GetTemplate(),
			Nodes: []string{s.set.Node}, CreateTime: timestamppb.Now(), Halt: h.GetId(),
		},
	})
	if err = errors.Join(err, os.MkdirAll(unfiledDir, 0o700)); err == nil {
		err = disk.WriteFile(filepath.Join(unfiledDir, id), record)
	}
	if err != nil {
		return err
	}
	detail := &firebreakv1.Event_Snapshot{Snapshot: &firebreakv1.SnapshotDetail{Id: id, Node: s.set.Node}}
	s.Append(&firebreakv1.Event{Kind: "snapshot.create", Actor: h.GetActor(), Reason: "forensic, for " + h.GetId(), Detail: detail})
	taken, _, err := s.machine.Snapshot(s.ctx, machine.SnapshotOptions{
		ID: id, Tenant: who.GetTenant(), Engagement: who.GetEngagement(), Sandbox: who.GetId(),
		Durable: true, Still: true, Commands: s.runningCommands, Resumed: func() {},
	})
	taken.Release()
	return err
}

// Preserved implements halt.Preserver.
func (set *Set) Preserved(ctx context.Context, r *meshv1.HaltRecord) (snapshots, failures []string, err error) {
	isIt := func(other *meshv1.HaltRecord) bool { return other.GetHalt().GetId() == r.GetHalt().GetId() }
	for _, s := range set.all() {
		for s.ctx.Err() == nil && slices.ContainsFunc(s.unpreserved(set.Halts.View()), isIt) {
			if !wait.Sleep(ctx, 20*time.Millisecond) {
				return nil, nil, ctx.Err()
			}
		}
	}
	if err := set.Obey(ctx, halt.Of(r)); err != nil {
		return nil, nil, err
	}
	if set.FileForensics(ctx) != nil {
		failures = []string{"its snapshots will be listed once etcd takes writes"}
	}
	set.forensics.mu.Lock()
	defer set.forensics.mu.Unlock()
	for id, t := range set.forensics.tries {
		switch {
		case t.halt != r.GetHalt().GetId() || !t.over:
		case t.err != nil:
			failures = append(failures, fmt.Sprintf("there is no snapshot of %s: %s", t.sandbox, strings.ToValidUTF8(status.Convert(t.err).Message(), "?")))
		default:
			snapshots = append(snapshots, id)
		}
	}
	return snapshots, failures, nil
}

// Unfiled lists the forensic snapshots that must be kept though etcd may have no record of them.
func Unfiled() (ids []string, err error) {
	entries, err := os.ReadDir(unfiledDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "snap-") {
			ids = append(ids, entry.Name())
		}
	}
	return ids, err
}

// TidyUnfiled removes the records that an earlier nodeagent had not finished writing.
func TidyUnfiled() error {
	paths, err := filepath.Glob(filepath.Join(unfiledDir, ".*"))
	for _, path := range paths {
		err = errors.Join(err, os.Remove(path))
	}
	return err
}

// FileForensics gives etcd the records of those that are finished.
func (set *Set) FileForensics(ctx context.Context) error {
	f := &set.forensics
	f.filing.Lock()
	defer f.filing.Unlock()
	inForce := set.Halts.View().InForce()
	f.mu.Lock()
	maps.DeleteFunc(f.tries, func(_ string, t try) bool {
		return t.over && !slices.ContainsFunc(inForce, func(r *meshv1.HaltRecord) bool { return r.GetHalt().GetId() == t.halt })
	})
	f.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, filingTimeout)
	defer cancel()
	ids, err := Unfiled()
	errs := []error{err}
	for _, id := range ids {
		if t, begun := f.get(id); !begun || t.over {
			errs = append(errs, set.file(ctx, id))
		}
	}
	return errors.Join(errs...)
}

func (set *Set) file(ctx context.Context, id string) error {
	path := filepath.Join(unfiledDir, id)
	taken := set.Host.Snapshots.Hold(id)
	if taken == nil { // It failed, or a crash cut it short.
		return os.Remove(path)
	}
	defer taken.Release()
	tenant := taken.Manifest.GetTenant()
	err := set.Store.Transact(ctx, func(tx *state.Tx) error {
		// Only a purge removes an engagement's record, and nothing may bring a purged tenant back.
		if _, err := set.Store.Engagements.Read(tx, state.Key{tenant, taken.Manifest.GetEngagement()}); err != nil {
			return state.IgnoreNotFound(err)
		}
		if _, err := set.Store.Snapshots.Read(tx, state.Key{tenant, id}); !state.IsNotFound(err) {
			return err
		}
		record := &meshv1.SnapshotRecord{}
		data, err := os.ReadFile(path)
		if err = errors.Join(err, proto.Unmarshal(data, record)); err != nil || record.GetSnapshot() == nil {
			return errors.Join(fmt.Errorf("%s cannot be read", path), err)
		}
		about := record.GetSnapshot()
		record.ManifestSha256 = taken.Ref.GetManifestSha256()
		about.State, about.Compatibility, about.Size = firebreakv1.SnapshotState_SNAPSHOT_STATE_READY, taken.Manifest.GetCompatibility(), uint64(taken.Size())
		set.Store.Snapshots.Write(tx, state.Key{tenant, id}, record)
		return nil
	})
	if err != nil {
		return err
	}
	return os.Remove(path)
}
