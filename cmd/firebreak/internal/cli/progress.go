package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"
	"google.golang.org/grpc/stats"
)

// slow says what each command that can take long is doing meanwhile. Builds have a meter of their own.
var slow = map[string]string{
	"sandbox create": "starting the sandbox", "sandbox fork": "forking", "sandbox snapshot": "taking the snapshot", "sandbox rollback": "rolling back",
	"sandbox hibernate": "hibernating", "sandbox wake": "waking", "sandbox delete": "destroying", "sandbox cp": "copying",
	"replica wait": "waiting for the replicas", "replica snapshot": "taking the snapshot", "replica reset": "resetting the replicas", "replica cp": "copying",
	"snapshot make-durable": "uploading", "snapshot export": "exporting", "branch delete": "destroying", "engagement close": "closing",
	"evidence export": "exporting", "evidence verify": "verifying", "evidence report": "writing the report", "evidence har": "exporting",
	"evidence pcap": "exporting", "evidence redact": "redacting", "audit export": "exporting", "template create": "making the template",
	"tenant purge": "purging", "node drain": "draining", "cluster backup": "backing up", "cluster restore": "restoring",
	"cluster rotate ca": "rotating the CA", "cluster rotate sealing-key": "sealing again", "selftest": "trying each host",
}

// showProgress has a slow command say that it is at work.
func (a *app) showProgress(cmd *cobra.Command, doing string) {
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// A file on standard output may be on this terminal too, or in a pager.
		output := cmd.Flag("output")
		if !slices.Contains(args, "-") && (output == nil || (output.Value.String() != "-" && (output.Changed || cmd.Name() != "har"))) {
			defer a.working(doing)()
		}
		return run(cmd, args)
	}
}

// working keeps a line on standard error until done is called, if a person is watching.
func (a *app) working(doing string) (done func()) {
	if a.status == nil || a.json {
		return func() {}
	}
	stdout, stderr := a.stdout, a.stderr
	a.stdout, a.stderr = above{a.status, stdout}, above{a.status, stderr}
	stop := a.status.start(doing)
	return func() {
		stop()
		a.stdout, a.stderr = stdout, stderr
	}
}

const (
	// Work that is over sooner shows nothing.
	quietTime   = 500 * time.Millisecond
	redrawEvery = 125 * time.Millisecond
	eraseLine   = "\r\x1b[K"
)

// A statusLine is a terminal's last line, which is redrawn while we work and leaves no trace.
type statusLine struct {
	to io.Writer
	// room is the terminal's width, or 0 while it is another program's.
	room  func() int
	moved byteCount

	mu sync.Mutex
	// midLine is set while the cursor is on a line of real output.
	drawn, midLine bool
}

// statusOn returns nil unless file is a terminal that can redraw a line.
func statusOn(file *os.File) *statusLine {
	if !isTerminal(file) || os.Getenv("TERM") == "dumb" {
		return nil
	}
	fd := int(file.Fd())
	return &statusLine{to: file, room: func() int {
		if foreground, err := unix.IoctlGetInt(fd, unix.TIOCGPGRP); err == nil && foreground != unix.Getpgrp() {
			return 0
		}
		if columns, _, _ := term.GetSize(fd); columns > 0 {
			return columns
		}
		return 80
	}}
}

func (s *statusLine) start(doing string) (stop func()) {
	began, before := time.Now(), s.moved.Load()
	stopped := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		for frame, pause := 0, quietTime; ; frame, pause = frame+1, redrawEvery {
			select {
			case <-stopped:
				return
			case <-time.After(pause):
			}
			text := fmt.Sprintf("%c %s: %s", `|/-\`[frame%4], doing, time.Since(began).Truncate(time.Second))
			if n := s.moved.Load() - before; n >= 1<<20 {
				text += ", " + mebibytes(n)
			}
			s.draw(text)
		}
	})
	return func() {
		close(stopped)
		drawing.Wait()
		s.draw("")
	}
}

func (s *statusLine) draw(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.show(text)
}

func (s *statusLine) show(text string) {
	room := s.room()
	if room > 0 && !s.midLine && (s.drawn || text != "") {
		fmt.Fprint(s.to, eraseLine+text[:min(len(text), room-1)]) // A line that wraps cannot be erased.
		s.drawn = text != ""
	}
}

// above writes real output, with the status line out of its way.
type above struct {
	status *statusLine
	to     io.Writer
}

func (a above) Write(p []byte) (int, error) {
	a.status.mu.Lock()
	defer a.status.mu.Unlock()
	if a.status.show(""); len(p) > 0 {
		a.status.midLine = p[len(p)-1] != '\n'
	}
	return a.to.Write(p)
}

// A byteCount is how much a connection has carried, both ways.
type byteCount struct{ atomic.Uint64 }

func (c *byteCount) HandleRPC(_ context.Context, event stats.RPCStats) {
	switch event := event.(type) {
	case *stats.InPayload:
		c.Add(uint64(event.Length))
	case *stats.OutPayload:
		c.Add(uint64(event.Length))
	}
}

func (*byteCount) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*byteCount) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*byteCount) HandleConn(context.Context, stats.ConnStats)                       {}
