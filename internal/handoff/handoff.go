// Package handoff passes a VM's packet socket from the nodeagent to the proxy, over a Unix socket.
//
// Each VM has a connection of its own. The nodeagent sends an Attachment and a HandoffHeader with the descriptors, and
// the proxy answers "ok" or an error. The VM has a network for as long as the connection lasts.
package handoff

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"time"

	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/tracing"
)

// SocketFile is the socket's name in the proxy's directory.
const SocketFile = "attach.sock"

const (
	network    = "unixpacket"
	accepted   = "ok"
	maxMessage = 4096
	timeout    = 30 * time.Second
)

// A Link is one end of a VM's connection.
type Link struct {
	conn *net.UnixConn
	// attaching is the proxy's span, from Receive to Answer.
	attaching trace.Span
	sockets   *Sockets
}

// Wait returns once the other end has let go, or Close was called.
func (l *Link) Wait() { _, _ = io.Copy(io.Discard, l.conn) }

// Close ends the attachment.
func (l *Link) Close() { l.conn.Close() }

// Detach asks the proxy to let go. Wait returns once it has, and has recorded the last events.
func (l *Link) Detach() {
	_ = l.conn.CloseWrite()
	_ = l.conn.SetReadDeadline(time.Now().Add(timeout))
}

// Files are what the proxy is given of a VM.
type Files struct {
	Socket *os.File
	// Bindings is where the proxy notes the names that it resolves for the VM. The nodeagent keeps it,
	// so that they outlive the proxy and pass to forks. It is open for reading and appending.
	Bindings *os.File
}

// Close closes both.
func (f Files) Close() {
	f.Socket.Close()
	f.Bindings.Close()
}

// Send gives the proxy copies of the files, and returns once the proxy is serving the VM.
func Send(ctx context.Context, path string, who *meshv1.Attachment, files Files) (l *Link, err error) {
	// Fd would put the socket, which the proxy shares, in blocking mode.
	raw, err := files.Socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) {
		l, err = send(ctx, path, who, &meshv1.HandoffHeader{Traceparent: tracing.Parent(ctx)}, unix.UnixRights(int(fd), int(files.Bindings.Fd())))
	})
	return l, errors.Join(closed, err)
}

func send(ctx context.Context, path string, who *meshv1.Attachment, header *meshv1.HandoffHeader, rights []byte) (*Link, error) {
	message, err := proto.Marshal(who)
	if err != nil {
		return nil, err
	}
	if message, err = (proto.MarshalOptions{}).MarshalAppend(message, header); err != nil {
		return nil, err
	}
	l := &Link{}
	err = disk.WithShortPath(path, func(short string) (err error) {
		l.conn, err = net.DialUnix(network, nil, &net.UnixAddr{Name: short, Net: network})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("reaching the proxy: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stop := context.AfterFunc(ctx, l.Close)

	reply := make([]byte, maxMessage)
	n := 0
	if _, _, err = l.conn.WriteMsgUnix(message, rights, nil); err == nil {
		n, err = l.conn.Read(reply)
	}
	if !stop() {
		err = ctx.Err()
	} else if err == nil && string(reply[:n]) != accepted {
		err = errors.New(string(reply[:n]))
	}
	if err != nil {
		l.Close()
		return nil, fmt.Errorf("attaching to the proxy: %w", err)
	}
	return l, nil
}

// Listen opens the proxy's socket.
func Listen(path string) (*net.UnixListener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return net.ListenUnix(network, &net.UnixAddr{Name: path, Net: network})
}

// Receive reads an attachment from a new connection. Only root, which is to say the nodeagent, may
// say whose traffic a socket carries.
func Receive(conn *net.UnixConn) (*Link, *meshv1.Attachment, Files, error) {
	l := &Link{conn: conn}
	raw, err := conn.SyscallConn()
	if err != nil {
		return l, nil, Files{}, err
	}
	var peer *unix.Ucred
	_ = raw.Control(func(fd uintptr) { peer, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })

	message, control := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(8))
	_ = conn.SetReadDeadline(time.Now().Add(timeout))
	n, controlBytes, _, _, err := conn.ReadMsgUnix(message, control)
	_ = conn.SetReadDeadline(time.Time{})
	if err != nil {
		return l, nil, Files{}, err
	}
	var files []*os.File
	for _, fd := range descriptors(control[:controlBytes]) {
		files = append(files, os.NewFile(uintptr(fd), "vm"))
	}
	who, header := &meshv1.Attachment{}, &meshv1.HandoffHeader{}
	ownFields := proto.UnmarshalOptions{DiscardUnknown: true}
	err = errors.Join(ownFields.Unmarshal(message[:n], who), ownFields.Unmarshal(message[:n], header))
	switch {
	case peer == nil || peer.Uid != 0:
		err = errors.New("only the nodeagent may attach a VM")
	case err == nil && header.GetSealedCa() != "" && len(files) == 0:
		l.sockets = &Sockets{CA: header.GetSealedCa(), link: l, replies: make(chan int, 1)}
		return l, who, Files{}, nil
	case len(files) != 2:
		err = errors.New("expected two descriptors")
	}
	if err != nil {
		for _, file := range files {
			file.Close()
		}
		return l, nil, Files{}, err
	}
	_, l.attaching = tracing.Start(tracing.Resume(context.Background(), header.GetTraceparent()), "attach", trace.WithSpanKind(trace.SpanKindServer))
	tracing.Identify(l.attaching, "id", who)
	return l, who, Files{files[0], files[1]}, nil
}

func descriptors(control []byte) (fds []int) {
	if messages, _ := unix.ParseSocketControlMessage(control); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	return fds
}

// Answer tells the nodeagent whether the VM is attached.
func (l *Link) Answer(err error) {
	if l.attaching != nil {
		tracing.End(l.attaching, err)
	}
	reply := accepted
	if err != nil {
		reply = fmt.Sprintf("%.1000s", err)
	}
	_, _ = l.conn.Write([]byte(reply))
}
