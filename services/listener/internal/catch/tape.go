package catch

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
)

var errTooLong = errors.New("it is longer than the listener reads")

// A tape is a buffered reader that keeps the very bytes that are read from it, and none that it has
// only read ahead. It is for one goroutine.
type tape struct {
	*bufio.Reader
	from io.Reader
	// ahead is what has come from the connection, and is not in body yet.
	ahead []byte
	body  *spool.Body
	// room is how much more may come.
	room int
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func newTape(from io.Reader) *tape {
	t := &tape{from: from, body: spool.NewBody("request", inbox.Kept), room: maxRead}
	t.Reader = bufio.NewReader(readerFunc(t.fill))
	return t
}

func (t *tape) fill(p []byte) (int, error) {
	if t.settle(); t.room <= 0 {
		return 0, errTooLong
	}
	n, err := t.from.Read(p[:min(len(p), t.room)])
	t.ahead, t.room = append(t.ahead, p[:n]...), t.room-n
	return n, err
}

func (t *tape) settle() {
	used := len(t.ahead) - t.Buffered()
	_, _ = t.body.Write(t.ahead[:used])
	t.ahead = t.ahead[:copy(t.ahead, t.ahead[used:])]
}

// take returns what has been read since the last take.
func (t *tape) take() *firebreakv1.Body {
	t.settle()
	taken := t.body.Proto()
	t.body, t.room = spool.NewBody("request", inbox.Kept), maxRead
	return taken
}

// release ends the tape, and returns a reader of all that has not been read from it.
func (t *tape) release() io.Reader {
	t.settle()
	return io.MultiReader(bytes.NewReader(t.ahead), t.from)
}

// Peeked is a connection whose start has been read into a buffer.
type Peeked struct {
	net.Conn
	Rest io.Reader
}

func (p Peeked) Read(data []byte) (int, error) { return p.Rest.Read(data) }
