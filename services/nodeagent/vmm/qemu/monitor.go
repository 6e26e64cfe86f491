package qemu

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/disk"
)

// A monitor speaks QMP, a message to a line. The scanner bounds each line to 64 KiB.
type monitor struct {
	path string

	mu     sync.Mutex
	conn   net.Conn // Nil until the next call, which opens a new session.
	lines  *bufio.Scanner
	closed bool
}

func (m *monitor) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hangUp()
	m.closed = true
}

func (m *monitor) hangUp() {
	if m.conn != nil {
		m.conn.Close()
		m.conn = nil
	}
}

// call runs one command. After any error it starts afresh, so that a late reply is never taken for
// that of the next command.
func (m *monitor) call(ctx context.Context, command string, arguments map[string]any, result any) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return fmt.Errorf("QEMU's %s: it has exited", command)
	}
	if m.conn == nil {
		err = disk.WithShortPath(m.path, func(short string) (err error) {
			m.conn, err = new(net.Dialer).DialContext(ctx, "unix", short)
			return err
		})
		if err == nil {
			m.lines = bufio.NewScanner(m.conn)
			err = m.exchange(ctx, "qmp_capabilities", nil, nil)
		}
	}
	if err == nil {
		err = m.exchange(ctx, command, arguments, result)
	}
	if err != nil || ctx.Err() != nil {
		m.hangUp()
	}
	if err != nil {
		return fmt.Errorf("QEMU's %s: %w", command, err)
	}
	return nil
}

func (m *monitor) exchange(ctx context.Context, command string, arguments map[string]any, result any) error {
	conn := m.conn
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	request := struct {
		Execute   string         `json:"execute"`
		Arguments map[string]any `json:"arguments,omitempty"`
		ID        string         `json:"id"`
	}{command, arguments, rand.Text()}
	if err := json.NewEncoder(conn).Encode(request); err != nil {
		return err
	}
	for m.lines.Scan() {
		var reply struct {
			ID     string
			Return json.RawMessage
			Error  *struct{ Desc string }
		}
		switch err := json.Unmarshal(m.lines.Bytes(), &reply); {
		case err != nil:
			return err
		case reply.ID != request.ID: // The greeting, an event, or a reply to an earlier session.
		case reply.Error != nil:
			return errors.New(reply.Error.Desc)
		case result == nil:
			return nil
		default:
			return json.Unmarshal(reply.Return, result)
		}
	}
	return cmp.Or(m.lines.Err(), io.ErrUnexpectedEOF)
}

// awaitRunning waits until any incoming state has been loaded.
func (m *monitor) awaitRunning(ctx context.Context) error {
	for {
		var state struct{ Status string }
		if err := m.call(ctx, "query-status", nil, &state); err != nil {
			return err
		}
		switch state.Status {
		case "running":
			return nil
		case "inmigrate":
			time.Sleep(time.Millisecond)
		default:
			return fmt.Errorf("the VM is %s, not running", state.Status)
		}
	}
}
