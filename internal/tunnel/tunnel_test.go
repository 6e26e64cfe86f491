package tunnel_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
)

type server struct {
	meshv1.UnimplementedTunnelServiceServer
	serve func(*tunnel.Conn)
	notes chan string
}

func (s server) OpenTunnel(stream meshv1.TunnelService_OpenTunnelServer) error {
	return tunnel.ServeNoting(stream, func(context.Context, *meshv1.TunnelHeader) (func(*tunnel.Conn), error) {
		if s.serve == nil {
			return nil, status.Error(codes.NotFound, "nobody is here")
		}
		return s.serve, nil
	}, func(note *meshv1.Serving) { s.notes <- note.GetExchange() })
}

func dial(t *testing.T, s server) (*tunnel.Conn, error) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	api := grpc.NewServer()
	meshv1.RegisterTunnelServiceServer(api, s)
	go api.Serve(listener) //nolint:errcheck // It ends with the test.
	t.Cleanup(api.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return tunnel.Dial(t.Context(), meshv1.NewTunnelServiceClient(conn), &meshv1.TunnelHeader{From: &meshv1.Attachment{}})
}

func open(t *testing.T, s server) *tunnel.Conn {
	t.Helper()
	c, err := dial(t, s)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Abort)
	return c
}

func TestEachHalfEndsByItself(t *testing.T) {
	sent := make([]byte, 3<<20)
	rand.Read(sent)
	c := open(t, server{serve: func(c *tunnel.Conn) {
		all, _ := io.ReadAll(c)
		_, _ = c.Write(all)
	}})
	_, _ = c.Write(sent)
	_ = c.CloseWrite()
	if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("got %d bytes back, and %v", len(got), err)
	}

	heard := make(chan string)
	c = open(t, server{serve: func(c *tunnel.Conn) {
		_ = c.CloseWrite()
		all, _ := io.ReadAll(c)
		heard <- string(all)
	}})
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("got %v, want the end", err)
	}
	_, _ = io.WriteString(c, "last words")
	c.Close()
	if got := <-heard; got != "last words" {
		t.Errorf("the server heard %q", got)
	}
}

func TestAResetIsNoEnd(t *testing.T) {
	if _, err := io.ReadAll(open(t, server{serve: (*tunnel.Conn).Abort})); !errors.Is(err, tunnel.ErrReset) {
		t.Errorf("the client got %v", err)
	}
	ended := make(chan error)
	open(t, server{serve: func(c *tunnel.Conn) {
		_, err := io.ReadAll(c)
		ended <- err
	}}).Abort()
	if err := <-ended; !errors.Is(err, tunnel.ErrReset) {
		t.Errorf("the server got %v", err)
	}
}

func TestARefusalSaysWhy(t *testing.T) {
	if _, err := dial(t, server{}); status.Code(err) != codes.NotFound {
		t.Errorf("got %v", err)
	}
}

func TestADeadlineLosesNothingAndANoteComesBeforeItsBytes(t *testing.T) {
	s := server{notes: make(chan string, 1)}
	s.serve = func(c *tunnel.Conn) {
		_, _ = c.Read(make([]byte, 1))
		select {
		case note := <-s.notes:
			_, _ = io.WriteString(c, note)
		default:
		}
	}
	c := open(t, s)
	_ = c.SetReadDeadline(time.Unix(1, 0))
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	_ = c.SetReadDeadline(time.Time{})
	c.Serving("x-1", false)
	_, _ = io.WriteString(c, "?")
	if got, err := io.ReadAll(c); string(got) != "x-1" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}
