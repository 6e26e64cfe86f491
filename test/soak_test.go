package test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// soakVariable is how long TestSoak goes on, such as 30m.
const soakVariable = "FIREBREAK_TEST_SOAK"

// A tally counts what happened, by name.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (c *tally) add(what string, n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counts[what] += n
}

// A worker is one tenant's share of the load. Any of its calls may fail, and it remembers those that did not.
type worker struct {
	*world
	tenant, engagement string
	random             *rand.Rand
	// reach is what each command does: it calls the target, and tries the decoy.
	reach string

	sandboxes []string
	// notes has, by durable snapshot, what its /note holds.
	notes map[string]string
	// commands and messages are the marks of those that were acknowledged.
	commands, messages []string
}

func (k *worker) step(ctx context.Context, mark string) (what string, err error) {
	if len(k.sandboxes) == 0 {
		return "create", k.start(ctx, "")
	}
	i := k.random.IntN(len(k.sandboxes))
	id := k.sandboxes[i]
	defer func() {
		if code := status.Code(err); code == codes.NotFound || code == codes.FailedPrecondition { // It is lost, or past its TTL.
			k.sandboxes = slices.DeleteFunc(k.sandboxes, func(other string) bool { return other == id })
		}
	}()
	switch roll := k.random.IntN(20); {
	case len(k.notes) == 0:
		return "durable snapshot", k.save(ctx, id, mark)
	case len(k.sandboxes) > 2 || roll < 2:
		k.sandboxes = slices.Delete(k.sandboxes, i, i+1)
		return "delete", k.DeleteSandbox(ctx, id)
	case roll < 4:
		return "create", k.start(ctx, "")
	case roll < 6:
		req := forkOf(id, 1)
		req.Ttl, req.Placement = durationpb.New(3*time.Minute), spread
		for child, err := range k.Fork(ctx, req) {
			if err != nil {
				return "fork", err
			}
			k.sandboxes = append(k.sandboxes, child.GetId())
		}
		return "fork", nil
	case roll < 7:
		return "durable snapshot", k.save(ctx, id, mark)
	case roll < 8:
		return "restore", k.start(ctx, slices.Min(slices.Collect(maps.Keys(k.notes))))
	case roll < 12:
		if _, err = k.PostMessage(ctx, &firebreakv1.PostMessageRequest{Engagement: k.engagement, Topic: "notes", Text: mark}); err == nil {
			k.messages = append(k.messages, mark)
		}
		return "message", err
	}
	if _, err = k.Exec(ctx, id, shell(k.reach+" # "+mark)); err == nil {
		k.commands = append(k.commands, mark)
	}
	return "command", err
}

func (k *worker) start(ctx context.Context, snapshot string) error {
	s, err := k.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: k.engagement, Snapshot: snapshot, Ttl: durationpb.New(3 * time.Minute)})
	if err == nil {
		k.sandboxes = append(k.sandboxes, s.GetId())
	}
	return err
}

func (k *worker) save(ctx context.Context, id, mark string) error {
	if result, err := k.Exec(ctx, id, shell("echo "+mark+" >/note")); err != nil || result.GetCommand().GetExitCode() != 0 {
		return cmp.Or(err, errors.New("the note was not written"))
	}
	reply, err := k.Snapshots.CreateSnapshot(ctx, &firebreakv1.CreateSnapshotRequest{Sandbox: id, Durable: true})
	if err != nil {
		return err
	}
	if k.notes[reply.GetSnapshot().GetId()] = mark; len(k.notes) > 6 {
		old := slices.Max(slices.Collect(maps.Keys(k.notes)))
		delete(k.notes, old)
		_, _ = k.Snapshots.DeleteSnapshot(ctx, &firebreakv1.DeleteSnapshotRequest{Id: old}) // Or else closing does.
	}
	return nil
}

func (k *worker) deleteSandboxes(t *testing.T) {
	eventually(t, func() error {
		for s, err := range k.ListSandboxes(t.Context(), &firebreakv1.ListSandboxesRequest{Engagement: k.engagement}) {
			return cmp.Or(err, k.DeleteSandbox(t.Context(), s.GetId()), fmt.Errorf("it had %v", s))
		}
		return nil
	})
}

// audit checks that nothing which was acknowledged is lost, closes the engagement, and verifies its log.
func (k *worker) audit(t *testing.T, counts *tally, key string) {
	for snapshot, note := range k.notes {
		var g guest
		eventually(t, func() error {
			s, err := k.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: k.engagement, Snapshot: snapshot})
			g = guest{s, t, k.world}
			return err
		})
		equal(t, "a durable snapshot's note", g.sh("cat /note"), note)
		check(t, k.DeleteSandbox(t.Context(), g.GetId()))
	}
	posted := map[string]int{}
	for m, err := range k.Messages(t.Context(), &firebreakv1.ReadMessagesRequest{Engagement: k.engagement}) {
		check(t, err)
		posted[m.GetText()]++
	}
	eventually(t, func() error {
		_, err := k.CloseEngagement(t.Context(), k.engagement)
		return err
	})
	logged := map[string]int{}
	for e, err := range k.Events(t.Context(), &firebreakv1.StreamEventsRequest{Engagement: k.engagement, OmitData: true}) {
		check(t, err)
		counts.add("events", 1)
		if _, mark, ok := strings.Cut(strings.Join(e.GetCommand().GetArgv(), " "), " # "); ok && e.GetKind() == "command.start" {
			logged[mark]++
		} else if e.GetKind() == "gap" {
			counts.add("marked gaps", 1)
		} else if e.GetVerdict() == "deny" {
			counts.add("denials", int(max(1, e.GetCount())))
		}
	}
	for _, mark := range k.commands {
		equal(t, "events for the command "+mark, logged[mark], 1)
	}
	for _, mark := range k.messages {
		equal(t, "copies of the message "+mark, posted[mark], 1)
	}
	counts.add("durable snapshots restored at the end", len(k.notes))
	for _, export := range [][]string{{"evidence", "export", "-e", k.engagement}, {"audit", "export"}} {
		bundle := filepath.Join(t.TempDir(), "bundle")
		k.ok(t, append(export, "--tenant", k.tenant, "-o", bundle)...)
		k.ok(t, "evidence", "verify", bundle, "--key", key)
		counts.add("logs verified", 1)
	}
}

// A breakage is a kind of fault. It returns what mends it.
type breakage struct {
	name string
	do   func() (mend func())
}

func (w *world) breakages(t *testing.T, random *rand.Rand, stores clusterStores, smallDisk string) []breakage {
	kill := breakage{"a service killed", func() func() {
		s := w.cluster.Services[random.IntN(len(w.cluster.Services))]
		s.Kill()
		return func() { w.revive(t, s) }
	}}
	return []breakage{
		kill, kill, kill,
		{"a host partitioned", func() func() {
			check(t, w.cluster.Partition(w.servicesIn(pki.NodeAgent)[random.IntN(3)].Machine))
			return func() { check(t, w.cluster.Heal()) }
		}},
		{"PostgreSQL stopped", func() func() {
			stores.postgres.Stop()
			return func() { check(t, stores.postgres.Start(t.Context())) }
		}},
		{"S3 stopped", func() func() {
			stores.s3.Stop()
			return func() { check(t, stores.s3.Start(t.Context())) }
		}},
		{"a disk filled", func() func() {
			free, err := disk.Free(smallDisk)
			filler, createErr := os.CreateTemp(smallDisk, "filler")
			check(t, errors.Join(err, createErr))
			for size := free; size > 0 && syscall.Fallocate(int(filler.Fd()), 0, 0, size) != nil; { // Others write there too.
				size -= 1 << 20
			}
			return func() { check(t, errors.Join(filler.Close(), os.Remove(filler.Name()))) }
		}},
	}
}

func TestSoak(t *testing.T) {
	length, lengthErr := time.ParseDuration(cmp.Or(os.Getenv(soakVariable), "3m"))
	seed, seedErr := strconv.ParseUint(cmp.Or(os.Getenv("FIREBREAK_TEST_SEED"), "1"), 10, 64)
	check(t, errors.Join(lengthErr, seedErr))
	w := private(t)
	smallDisk := filepath.Join(w.dir, "host3")
	check(t, errors.Join(os.Mkdir(smallDisk, 0o700), syscall.Mount("small", smallDisk, "tmpfs", 0, "size=6g")))
	defer syscall.Unmount(smallDisk, syscall.MNT_DETACH) //nolint:errcheck // It was just mounted.
	stores := w.startClusterWithTwoMonitors(t, 3, 3)
	listener, _, err := w.cluster.AddListener(t.Context(), w.cluster.Machines[0])
	check(t, err)
	stores.giveTo(t, listener)
	w.revive(t, listener)
	before, target, decoy := w.clusterFootprint(t), w.target(t), w.target(t)
	counts := &tally{counts: map[string]int{}}

	ctx, stop := context.WithTimeout(t.Context(), length+time.Hour)
	until := time.Now().Add(length)
	var workers []*worker
	var working sync.WaitGroup
	defer working.Wait()
	defer stop()
	for n := range uint64(3) {
		k := &worker{random: rand.New(rand.NewPCG(seed, n+1)), notes: map[string]string{}}
		k.tenant, k.world = w.newTenant(t, "--sandboxes", "12")
		k.engagement = k.world.engagement(t, target.v4)
		k.reach = fmt.Sprintf("curl -sm2 %s; echo >/dev/udp/%s/7; curl -sm1 %[2]s", target.v4, decoy.v4)
		workers = append(workers, k)
		working.Go(func() {
			for step := 0; ctx.Err() == nil; step++ {
				bounded, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
				what, err := k.step(bounded, fmt.Sprint("mark-", n, "-", step))
				if cancel(); err != nil {
					what += ", failed"
					wait.Sleep(ctx, 500*time.Millisecond)
				}
				counts.add(what, 1)
			}
		})
	}

	// Each kind comes once in each round, in an order that the seed gives, and the first round is never cut short. Some last long enough for a host to be lost.
	random := rand.New(rand.NewPCG(seed, 0))
	kinds := w.breakages(t, random, stores, smallDisk)
	longest := min(length/16, 80*time.Second)
	for round := 0; round == 0 || time.Now().Before(until); round++ {
		for _, i := range random.Perm(len(kinds)) {
			if wait.Sleep(ctx, time.Duration(2+random.IntN(10))*time.Second); round > 0 && time.Now().After(until) {
				break
			}
			mend := kinds[i].do()
			wait.Sleep(ctx, time.Duration(math.Pow(random.Float64(), 2)*float64(longest)))
			mend()
			counts.add(kinds[i].name, 1)
		}
	}
	stop()
	working.Wait()

	untouched(t, decoy.Node)
	counts.add("packets at the target", int(received(t, target.Node)))
	var key string
	eventually(t, func() (err error) {
		key, err = w.EvidenceKey(t.Context())
		return err
	})
	key = writeFile(t, "key", key)
	for _, k := range workers {
		k.deleteSandboxes(t)
	}
	// Hosts would otherwise use their own copies, whatever the bucket has.
	hosts := w.servicesIn(pki.NodeAgent)
	for _, s := range hosts {
		s.Stop()
		copies, _ := filepath.Glob(s.Config.Dir + "/snapshots/snap-*")
		for _, dir := range copies {
			check(t, os.RemoveAll(dir))
		}
	}
	w.revive(t, hosts...)
	for _, k := range workers {
		k.audit(t, counts, key)
	}
	w.ok(t, "audit", "export", "--platform", "-o", key+".platform")
	w.ok(t, "evidence", "verify", key+".platform", "--key", key)
	counts.add("logs verified", 1)
	w.nothingNewInCluster(t, before)
	stores.noSnapshotsBelow(t, "")
	untouched(t, decoy.Node)
	for _, what := range slices.Sorted(maps.Keys(counts.counts)) {
		t.Logf("%8d %s", counts.counts[what], what)
	}
	wanted := []string{"command", "message", "fork", "denials", "packets at the target", "durable snapshots restored at the end"}
	for _, kind := range kinds {
		wanted = append(wanted, kind.name)
	}
	for _, what := range wanted {
		if counts.counts[what] == 0 {
			t.Errorf("seed %d gave no %s", seed, what)
		}
	}
}
