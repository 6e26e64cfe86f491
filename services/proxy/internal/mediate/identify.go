package mediate

import (
	"bytes"
	"errors"
	"io"
	"net"
	"time"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/hello"
)

// A kind is what a stream carries.
type kind uint8

const (
	undecided kind = iota
	isOpaque
	isHTTP1
	isHTTP2
	isTLS
)

// patience is how long a few bytes that could open anything wait for more. Their sender may be
// waiting for an answer.
const patience = 250 * time.Millisecond

func kindOf(start []byte) kind {
	preface := []byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
	if yes, sure := hello.Starts(start); !sure {
		return undecided
	} else if yes {
		return isTLS
	}
	switch guess := http1.Sniff(start); {
	case bytes.HasPrefix(start, preface):
		return isHTTP2
	case guess == http1.No:
		return isOpaque
	case guess == http1.Yes && !bytes.HasPrefix(preface, start), len(start) >= http1.MaxHead:
		return isHTTP1
	}
	return undecided
}

// identify waits for the guest's first bytes, and takes none of them.
func (s *Session) identify() (kind, error) {
	if err := s.in.Await(); err != nil {
		return undecided, err
	}
	for {
		if k := kindOf(s.in.Buffered()); k != undecided {
			return k, nil
		}
		limit := patience
		if !s.lenient() {
			limit = slowPatience // Nothing but HTTP will pass.
		}
		if err := s.fillWithin(limit); isTimeout(err) || errors.Is(err, io.EOF) {
			if http1.Sniff(s.in.Buffered()) == http1.Yes {
				return isHTTP1, nil
			}
			return undecided, nil
		} else if err != nil {
			return undecided, err
		}
	}
}

// fillWithin buffers more of what the guest sends, unless that takes too long.
func (s *Session) fillWithin(limit time.Duration) error {
	_ = s.guest.SetReadDeadline(time.Now().Add(limit))
	defer s.guest.SetReadDeadline(time.Time{}) //nolint:errcheck // The next read says if it has closed.
	return s.in.Fill()
}

// watchGuest returns a channel that is closed if the guest ends its side. Nothing else may read the
// guest until stop has been called. Nothing that it sends meanwhile is lost.
func (s *Session) watchGuest() (gone <-chan struct{}, stop func()) {
	ended, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		var err error
		for err == nil {
			err = s.in.Fill()
		}
		if !isTimeout(err) && !errors.Is(err, http1.ErrFull) {
			close(ended)
		}
	}()
	return ended, func() {
		_ = s.guest.SetReadDeadline(time.Unix(1, 0))
		<-stopped
		_ = s.guest.SetReadDeadline(time.Time{})
	}
}

func isTimeout(err error) bool {
	failure, ok := errors.AsType[net.Error](err)
	return ok && failure.Timeout()
}
