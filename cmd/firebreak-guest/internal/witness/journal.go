// Package witness tells the nodeagent of each program that starts in the guest, and of signs that
// someone is interfering with the agent. Root can defeat all of it. A Journal is safe for concurrent use.
package witness

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"sort"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/execs"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// gatherDelay lets one reply carry many programs, since each reply costs as much as an exec.
	gatherDelay = 50 * time.Millisecond
	// keptBytes of the latest records stay, sent or not, for a stream that takes over. Each counts
	// entryBytes more than its size.
	keptBytes, entryBytes = 2 << 20, 64
	batchBytes            = 128 << 10
	// signDelay makes one sign of an act that the kernel reports several times.
	signDelay = 2 * time.Second
)

type entry struct {
	number  uint64
	command string
	record  []byte
}

// A Journal numbers the programs, and keeps the latest. A number with no entry was lost.
type Journal struct {
	changed wait.Signal

	mu       sync.Mutex
	ring     *ring
	commands map[uint64]string // By the id of each one's cgroup.
	entries  []entry
	bytes    int
	last     uint64
	// mark is what last was when the workload was frozen, while it is.
	mark   uint64
	marked bool
	// life counts the VMs that the guest has been.
	life   int
	signs  guestv1.Signs
	signed map[*uint64]time.Time
}

func newJournal(r *ring) *Journal {
	return &Journal{ring: r, commands: map[uint64]string{}, signed: map[*uint64]time.Time{}}
}

// Start watches for programs, and for debuggers, for as long as the guest runs.
func Start(layout Layout) (*Journal, error) {
	r, ready, err := installHook(layout)
	if err != nil {
		return nil, err
	}
	j := newJournal(r)
	go j.gather(ready)
	return j, j.guardAgent()
}

func (j *Journal) gather(ready *os.File) {
	pending := func(uintptr) bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		return j.ring.pending()
	}
	for raw, err := ready.SyscallConn(); err == nil && raw.Read(pending) == nil; j.Flush() {
		time.Sleep(gatherDelay)
	}
}

// Flush has every program so far sent, and returns the number of the last.
func (j *Journal) Flush() uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.drain()
	return j.last
}

// drain, add and sign need the lock.
func (j *Journal) drain() {
	before := j.last
	dropped, disturbed := j.ring.drain(j.add)
	if j.last += dropped; j.last != before {
		j.changed.Notify()
	}
	if disturbed {
		j.sign(&j.signs.ReportingChanged)
	}
}

func (j *Journal) add(record []byte) bool {
	if len(record) < headerSize {
		return false
	}
	path := int(binary.NativeEndian.Uint32(record[atPathSize:]))
	if argv := len(record) - headerSize - path; path > execs.MaxPath || argv < 0 || argv > execs.MaxArgv {
		return false
	}
	j.last++
	j.entries = append(j.entries, entry{j.last, j.commands[binary.NativeEndian.Uint64(record[atCgroup:])], bytes.Clone(record)})
	for j.bytes += len(record) + entryBytes; j.bytes > keptBytes; {
		j.dropOldest()
	}
	return true
}

func (j *Journal) dropOldest() {
	j.bytes -= len(j.entries[0].record) + entryBytes
	j.entries[0] = entry{}
	j.entries = j.entries[1:]
}

func (j *Journal) sign(count *uint64) {
	if at, seen := j.signed[count]; !seen || time.Since(at) >= signDelay {
		*count++
		j.signed[count] = time.Now()
		j.changed.Notify()
	}
}

func (j *Journal) notice(count *uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.sign(count)
}

// Name says which command a cgroup belongs to, until Forget.
func (j *Journal) Name(cgroup uint64, command string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.commands[cgroup] = command[:min(len(command), execs.MaxCommand)]
}

// Forget undoes Name, once the command's cgroup has gone.
func (j *Journal) Forget(command string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.drain()
	maps.DeleteFunc(j.commands, func(_ uint64, name string) bool { return name == command })
}

// Progress returns a number that grows with every exec, to pass to Expect later.
func (j *Journal) Progress() uint64 { return j.ring.progress() }

// Expect says that a program has certainly started since Progress returned before. If the hook has seen none,
// that is a sign of tampering.
func (j *Journal) Expect(before uint64) {
	if j.Progress() == before {
		j.notice(&j.signs.ReportingChanged)
	}
}

// Mark is Flush for a workload that has been frozen for a snapshot. It remembers the number until Unmark, so
// that Restart, in a copy, can drop the programs that were its original's.
func (j *Journal) Mark() uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.drain()
	j.mark, j.marked = j.last, true
	return j.last
}

// Unmark undoes Mark.
func (j *Journal) Unmark() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.marked = false
}

// Restart begins a new VM. It keeps only the execs that were under way at the Mark: their programs have
// not run yet, and will start in every copy.
func (j *Journal) Restart() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.drain(); !j.marked {
		j.mark = j.last
	}
	for len(j.entries) > 0 && j.entries[0].number <= j.mark {
		j.dropOldest()
	}
	for i := range j.entries {
		j.entries[i].number -= j.mark
	}
	j.last, j.marked = j.last-j.mark, false
	j.life++
	j.signs.Reset()
	clear(j.signed)
	j.changed.Notify()
}

var errRestarted = errors.New("the guest has become another VM")

// Serve sends what follows the program with a number, until ctx ends.
func (j *Journal) Serve(ctx context.Context, after uint64, send func(*guestv1.WatchResponse) error) error {
	j.mu.Lock()
	life := j.life
	j.mu.Unlock()
	heartbeat := time.NewTimer(execs.Heartbeat)
	defer heartbeat.Stop()
	var told uint64
	for due := true; ; {
		changed := j.changed.Next()
		reply, now := j.next(after)
		if now != life {
			return errRestarted
		}
		after = reply.GetAfter() + reply.GetLost() + uint64(len(reply.GetPrograms()))
		if signs := sum(reply.GetSigns()); due || after != reply.GetAfter() || signs != told {
			if err := send(reply); err != nil {
				return err
			}
			heartbeat.Reset(execs.Heartbeat)
			due, told = false, signs
			continue
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-changed:
		case <-heartbeat.C:
			j.Flush() // A ring that has been interfered with wakes nobody.
			due = true
		}
	}
}

func sum(s *guestv1.Signs) uint64 {
	return s.GetTraced() + s.GetLinkChanged() + s.GetReportingChanged()
}

func (j *Journal) next(after uint64) (_ *guestv1.WatchResponse, life int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	after = min(after, j.last)
	reply := &guestv1.WatchResponse{
		After: after, Lost: j.last - after,
		Signs: &guestv1.Signs{Traced: j.signs.GetTraced(), LinkChanged: j.signs.GetLinkChanged(), ReportingChanged: j.signs.GetReportingChanged()},
	}
	rest := j.entries[sort.Search(len(j.entries), func(i int) bool { return j.entries[i].number > after }):]
	if len(rest) == 0 {
		return reply, j.life
	}
	reply.Lost = rest[0].number - after - 1
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	size := 0
	for i, e := range rest[:min(len(rest), execs.MaxBatch)] {
		if size += len(e.record); size > batchBytes || e.number != rest[0].number+uint64(i) {
			break
		}
		reply.Programs = append(reply.Programs, e.program(uint64(now.Nano())))
	}
	return reply, j.life
}

func (e entry) program(now uint64) *guestv1.Program {
	number := func(at int) uint32 { return binary.NativeEndian.Uint32(e.record[at:]) }
	text, path := e.record[headerSize:], number(atPathSize)
	return &guestv1.Program{
		Pid: number(atPID), ParentPid: number(atParent), Uid: number(atUID), Command: e.command,
		Executable: bytes.TrimSuffix(text[:path], []byte{0}), Argv: text[path:], ArgvSize: number(atArgvSize),
		AgeMicros: (now - min(now, binary.NativeEndian.Uint64(e.record[atTime:]))) / 1000,
	}
}
