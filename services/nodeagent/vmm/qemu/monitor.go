package qemu

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"sync"
	"time"
)

// A monitor speaks QMP, a message to a line. The scanner bounds each line to 64 KiB.
type monitor struct {
	mu    sync.Mutex
	conn  net.Conn
	lines *bufio.Scanner
}

func newMonitor(conn net.Conn) *monitor { return &monitor{conn: conn, lines: bufio.NewScanner(conn)} }

// call runs one command. A cancelled call leaves the monitor unusable.
func (m *monitor) call(ctx context.Context, command string, arguments map[string]any, result any) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer context.AfterFunc(ctx, func() { _ = m.conn.SetDeadline(time.Now()) })()

	request := struct {
		Execute   string         `json:"execute"`
		Arguments map[string]any `json:"arguments,omitempty"`
	}{command, arguments}
	if err := json.NewEncoder(m.conn).Encode(request); err != nil {
		return fmt.Errorf("QEMU's %s: %w", command, err)
	}
	for m.lines.Scan() {
		var reply struct {
			Return json.RawMessage
			Error  *struct{ Desc string }
		}
		switch err := json.Unmarshal(m.lines.Bytes(), &reply); {
		case err != nil:
			return fmt.Errorf("QEMU's %s: %w", command, err)
		case reply.Error != nil:
			return fmt.Errorf("QEMU's %s: %s", command, reply.Error.Desc)
		case reply.Return == nil: // The greeting, or an event.
		case result == nil:
			return nil
		default:
			return json.Unmarshal(reply.Return, result)
		}
	}
	err := m.lines.Err()
	if err == nil {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("QEMU's %s: %w", command, err)
}

// awaitRunning opens the session, and waits until any incoming state has been loaded.
func (m *monitor) awaitRunning(ctx context.Context) error {
	if err := m.call(ctx, "qmp_capabilities", nil, nil); err != nil {
		return err
	}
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
