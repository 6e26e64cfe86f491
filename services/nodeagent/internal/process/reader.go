// Package process records the programs that start in a guest, by its agent's word, and any sign that
// the agent has been interfered with. Every reply is hostile input. A Reader is safe for concurrent use.
package process

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// The limits of one VM, which the docs state.
const (
	eventRate, eventBurst = 500, 20_000
	byteRate, byteBurst   = 256 << 10, 4 << 20
	// readRate bounds the host's work. Each reply counts replyBytes more than its size.
	readRate, replyBytes = 8 << 20, 4 << 10
	// silentSeconds are counted while the VM runs.
	silentSeconds = 40
	// patience is how long a guest can hold up anything by being behind with its reports.
	patience = 2 * time.Second
	// tamperDelay is the least time between two events for one sign.
	tamperDelay = 5 * time.Second
	retryDelay  = 250 * time.Millisecond
)

// A VM is what a Reader needs of the guest's owner.
type VM interface {
	Agent() guestv1.GuestServiceClient
	// Clock runs while the guest does.
	Clock() *wait.Clock
	Append(*firebreakv1.Event)
}

// A Reader follows one VM.
type Reader struct {
	vm VM
	// spare reports whether the spool has room for events that can be left out.
	spare  func() bool
	file   *os.File
	ctx    context.Context //nolint:containedctx // The reader's lifetime.
	stop   context.CancelFunc
	duties sync.WaitGroup
	taken  wait.Signal

	mu            sync.Mutex
	ledger, saved ledger
	events, bytes *rate.Limiter
	tampered      [signs]time.Time
	// fault is the last way in which the agent broke the protocol.
	fault string
	quiet int // Seconds.
}

// Follow reads until Leave or Finish. It goes on from where an earlier Reader with the same VM
// directory stopped.
func Follow(vm VM, dir string, spare func() bool) (*Reader, error) {
	file, saved, err := openLedger(dir)
	if err != nil {
		return nil, err
	}
	r := &Reader{
		vm: vm, spare: spare, file: file, ledger: saved, saved: saved, fault: "a reply was out of order",
		events: rate.NewLimiter(eventRate, eventBurst), bytes: rate.NewLimiter(byteRate, byteBurst),
	}
	r.ctx, r.stop = context.WithCancel(context.Background())
	if !saved.Mute {
		r.duties.Go(r.read)
		r.duties.Go(r.tick)
	}
	return r, nil
}

// update changes the ledger. It is saved after the events, so a crash can repeat some but loses none.
func (r *Reader) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if change(); r.ledger != r.saved {
		if err := r.ledger.write(r.file); err != nil {
			slog.Warn("the next nodeagent may record some processes again", "error", err)
		}
		r.saved = r.ledger
		r.taken.Notify()
	}
}

func (r *Reader) state() ledger {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ledger
}

func (r *Reader) read() {
	pace := rate.NewLimiter(readRate, readRate)
	for {
		if _, err := r.vm.Clock().Running(r.ctx); err != nil {
			return
		}
		// Anything else may be overload or a long pause, and at worst ends in silence.
		switch code := status.Code(r.stream(pace)); {
		case code == codes.ResourceExhausted:
			r.update(func() { r.broke("a reply was too large") })
		case code == codes.Unimplemented && r.state().Answered:
			r.update(func() { r.broke("it no longer reports") })
		case code == codes.Unimplemented:
			r.update(func() {
				r.ledger.Mute = true
				r.vm.Append(&firebreakv1.Event{Kind: gapKind, Reason: "the guest's agent is from an earlier release, and reports no processes"})
			})
			return
		}
		if !wait.Sleep(r.ctx, retryDelay) {
			return
		}
	}
}

// stream returns nil if it has hung up on a bad reply.
func (r *Reader) stream(pace *rate.Limiter) error {
	ctx, hangUp := context.WithCancel(r.ctx)
	defer hangUp()
	stream, err := r.vm.Agent().Watch(ctx, &guestv1.WatchRequest{After: r.state().Last}, grpc.WaitForReady(true))
	for fault := ""; err == nil && fault == ""; {
		var reply *guestv1.WatchResponse
		if reply, err = stream.Recv(); err != nil {
			break
		}
		r.update(func() {
			r.ledger.Answered, r.quiet = true, 0
			if fault = faultIn(reply, r.ledger); fault != "" {
				r.broke(fault)
			} else {
				r.take(reply)
			}
		})
		err = pace.WaitN(ctx, proto.Size(reply)+replyBytes)
	}
	return err
}

// tick counts seconds rather than measure them, so that a nodeagent which was itself held up does not
// blame the guest.
func (r *Reader) tick() {
	for then := r.vm.Clock().Now(); wait.Sleep(r.ctx, time.Second) && !r.state().Mute; {
		now := r.vm.Clock().Now()
		r.update(func() {
			r.recordTampering(false)
			if r.spare() {
				r.recordGaps()
			}
			if now.Sub(then) < time.Second/2 {
				return
			}
			if r.quiet++; r.quiet == silentSeconds {
				r.vm.Append(&firebreakv1.Event{Kind: silentKind, Reason: fmt.Sprintf("the guest's agent has not answered for %d s", silentSeconds)})
			}
		})
		then = now
	}
}

// Await waits, for a short time at most, until the program with a number has been accounted for.
func (r *Reader) Await(ctx context.Context, last uint64) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()
	_ = r.taken.Until(ctx, func() bool { now := r.state(); return now.Last >= last || now.Mute })
}

// Leave stops, for another Reader to go on.
func (r *Reader) Leave() {
	r.stop()
	r.duties.Wait()
	r.file.Close()
}

// Finish is for a VM that is about to end. tally stops its processes, and returns the number of the last.
func (r *Reader) Finish(tally func(context.Context) (last uint64, known bool)) {
	defer r.file.Close()
	last, known := uint64(0), r.state().Mute
	if !known {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		last, known = tally(ctx)
		r.Await(ctx, last)
	}
	r.stop()
	r.duties.Wait()
	r.update(func() {
		if known = known && last <= maxPrograms; known && last > r.ledger.Last {
			r.ledger.Missing[unsent] += last - r.ledger.Last
			r.ledger.Last = last
		}
		r.recordTampering(true)
		r.recordGaps()
		if !known {
			r.vm.Append(&firebreakv1.Event{Kind: gapKind, Reason: "the VM ended with no last word from its agent, so its last processes may be missing"})
		}
	})
}
