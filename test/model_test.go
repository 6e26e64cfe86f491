package test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// contents is a model of all that the test has put in a VM.
type contents struct {
	// memory is in a process's variables, and files are on its disk.
	memory, files map[string]string
	// lineage ends with the sandbox itself.
	lineage []string
}

func (c contents) clone() contents {
	return contents{maps.Clone(c.memory), maps.Clone(c.files), slices.Clone(c.lineage)}
}

func (c contents) String() string {
	var lines []string
	for kind, values := range map[string]map[string]string{"memory": c.memory, "file": c.files} {
		for key, value := range values {
			lines = append(lines, kind+" "+key+" "+value)
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

// The keeper is a shell that runs what is written to its pipe. Each value is a short word many times
// over, so that it spans pages; show prints it only if every copy agrees.
const (
	startKeeper = `mkdir /files; mkfifo /run/ask /run/told
		(declare -A m; while read -r line </run/ask; do eval "$line" >/run/told; done) >/dev/null 2>&1 &`
	askKeeper = `echo '%s' >/run/ask; cat /run/told`
	show      = `{ echo 'for k in "${!m[@]}"; do echo "memory $k" $(uniq <<<"${m[$k]}"); done' >/run/ask; cat /run/told
		for f in $(ls /files); do echo "file $f" $(uniq /files/$f); done; } | LC_ALL=C sort`
)

type model struct {
	t         *testing.T
	w         *world
	random    *rand.Rand
	sandboxes map[string]contents
	asleep    map[string]bool
	snapshots map[string]contents
	done      map[string]int
	deepest   int
}

func (m *model) guest(id string) guest { return guest{&firebreakv1.Sandbox{Id: id}, m.t, m.w} }

// pick prefers the deeper of two, so that lineages grow.
func (m *model) pick(from map[string]contents, fit func(string) bool) string {
	ids := slices.DeleteFunc(slices.Collect(maps.Keys(from)), func(id string) bool { return !fit(id) })
	if len(ids) == 0 {
		return ""
	}
	// Ids are random, so the order is by content: the same seed then makes the same choices.
	slices.SortFunc(ids, func(a, b string) int { return cmp.Compare(from[a].memory["born"], from[b].memory["born"]) })
	a, b := ids[m.random.IntN(len(ids))], ids[m.random.IntN(len(ids))]
	if len(from[b].lineage) > len(from[a].lineage) {
		return b
	}
	return a
}

func (m *model) verify(id string) {
	m.t.Helper()
	// Only sometimes from the disk itself, so that snapshots catch writes that are still in memory too.
	flush := []string{"", "sync; echo 3 >/proc/sys/vm/drop_caches; "}[m.random.IntN(2)]
	if got := m.guest(id).sh("%s", flush+show); got != m.sandboxes[id].String() {
		m.t.Fatalf("%s has\n%s\nand the model has\n%s", id, got, m.sandboxes[id])
	}
}

func (m *model) set(id, key, value string) {
	m.guest(id).sh(askKeeper, fmt.Sprintf("m[%s]=$(yes %s | head -n 1500)", key, value))
	m.sandboxes[id].memory[key] = value
}

func (m *model) adopt(child *firebreakv1.Sandbox, from contents, step int) {
	c := from.clone()
	equal(m.t, "its lineage", fmt.Sprint(child.GetLineage()), fmt.Sprint(c.lineage))
	c.lineage = append(c.lineage, child.GetId())
	m.sandboxes[child.GetId()], m.deepest = c, max(m.deepest, len(c.lineage)-1)
	m.verify(child.GetId())
	m.set(child.GetId(), "born", fmt.Sprintf("%05d", step))
}

// step does one operation, and reports whether it could.
func (m *model) step(operation string, n int) bool {
	t, w, ctx := m.t, m.w, m.t.Context()
	id := m.pick(m.sandboxes, func(id string) bool { return m.asleep[id] == (operation == "wake") })
	if id == "" {
		return false
	}
	c, value := m.sandboxes[id], fmt.Sprint("value", n)
	switch operation {
	case "write":
		key := fmt.Sprint("k", m.random.IntN(3))
		m.set(id, key, value)
		m.guest(id).sh("yes %s | head -n 5000 >/files/%s", value, key)
		c.files[key] = value
		if gone := fmt.Sprint("k", m.random.IntN(6)); gone != key {
			m.guest(id).sh("rm -f /files/%s", gone)
			delete(c.files, gone)
		}
	case "snapshot":
		m.set(id, "born", fmt.Sprintf("%05d", n))
		m.snapshots[m.guest(id).snapshot("").GetId()] = c.clone()
		m.set(id, "born", fmt.Sprintf("%05d+", n))
	case "fork", "fork a snapshot":
		source := id
		if operation != "fork" {
			source = m.pick(m.snapshots, func(string) bool { return true })
			c = m.snapshots[source]
		}
		if source == "" || len(m.sandboxes) == 4 {
			return false
		}
		req := forkOf(source, 1)
		req.Persistent, req.Placement = true, &firebreakv1.Placement{Strategy: firebreakv1.Strategy_STRATEGY_SPREAD}
		m.adopt(w.fork(t, req)[0].Sandbox, c, n)
	case "roll back":
		to := m.pick(m.snapshots, func(snapshot string) bool {
			of := m.snapshots[snapshot].lineage
			return slices.Contains(c.lineage, of[len(of)-1])
		})
		if to == "" {
			return false
		}
		_, err := w.RollBack(ctx, id, to)
		check(t, err)
		restored := m.snapshots[to].clone()
		restored.lineage = c.lineage
		m.sandboxes[id] = restored
		m.verify(id)
		m.set(id, "born", fmt.Sprintf("%05d", n))
	case "hibernate":
		_, err := w.Hibernate(ctx, id)
		check(t, err)
		m.asleep[id] = true
	case "wake":
		_, err := w.Wake(ctx, id)
		check(t, err)
		m.asleep[id] = false
		m.verify(id)
	case "delete":
		if len(m.sandboxes) < 3 {
			return false
		}
		for other, its := range m.sandboxes { // The oldest, asleep or not.
			if its.memory["born"] < m.sandboxes[id].memory["born"] {
				id = other
			}
		}
		check(t, w.DeleteSandbox(ctx, id))
		delete(m.sandboxes, id)
	case "delete a snapshot":
		if len(m.snapshots) < 2 {
			return false
		}
		doomed := m.pick(m.snapshots, func(string) bool { return true })
		check(t, w.DeleteSnapshot(ctx, doomed))
		delete(m.snapshots, doomed)
	}
	t.Logf("%d: %s (%s)", n, operation, id)
	return true
}

// FIREBREAK_TEST_SEED picks another sequence.
func TestARandomSequenceAgreesWithAModel(t *testing.T) {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("FIREBREAK_TEST_SEED"), testenv.Size("1", "2")), 10, 64)
	check(t, err)
	w := twoHosts(t)
	m := &model{
		t: t, w: w, random: rand.New(rand.NewPCG(seed, seed)),
		sandboxes: map[string]contents{}, asleep: map[string]bool{}, snapshots: map[string]contents{}, done: map[string]int{},
	}
	root := w.persistent(t)
	root.sh(startKeeper)
	m.adopt(root.Sandbox, contents{memory: map[string]string{}, files: map[string]string{}}, 0)

	kinds := []string{"write", "snapshot", "fork", "fork a snapshot", "roll back", "hibernate", "wake", "delete", "delete a snapshot"}
	weighted := append([]string{"write", "write", "fork", "fork", "wake", "delete"}, kinds...)
	for n, steps := 1, 0; steps < testenv.Size(30, 200) || m.deepest < 5 || len(m.done) < len(kinds); n++ {
		if n > 5000 {
			t.Fatalf("seed %d is stuck at a depth of %d, after %v", seed, m.deepest, m.done)
		}
		if operation := weighted[m.random.IntN(len(weighted))]; m.step(operation, n) {
			m.done[operation]++
			steps++
		}
	}
	for id := range m.sandboxes {
		_, err := w.Wake(t.Context(), id)
		check(t, err)
		m.verify(id)
	}
	for id, c := range m.snapshots {
		child := w.fork(t, forkOf(id, 1))[0]
		m.adopt(child.Sandbox, c, 0)
		check(t, w.DeleteSandbox(t.Context(), child.GetId()))
	}
	t.Logf("seed %d: %d generations deep, after %v", seed, m.deepest, m.done)
}
