// Package agent serves the nodeagent's calls inside a guest.
package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/signal"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/boot"
	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/witness"
	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/trust"
)

type server struct {
	guestv1.UnimplementedGuestServiceServer
	processes *processes
	commands  commands
	journal   *witness.Journal
	callers   *callers
	hosts     *os.File
	changes   *os.File
	built     bool
	// random is opened once, since the workload may remove or replace its name.
	random *os.File

	trusting sync.Mutex
	trust    *trust.Store
}

// Serve answers calls until the listener fails. Commands run in cgroups below cgroup.
func Serve(guest boot.Guest, cgroup string) error {
	// A workload's "pkill" should not end the machine. Unlike ignoring them, catching these signals
	// is not inherited by commands.
	signal.Notify(make(chan os.Signal, 1), unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT)

	s := grpc.NewServer(
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second}),
		grpc.StaticStreamWindowSize(1<<20), grpc.StaticConnWindowSize(4<<20),
	)
	random, err := os.OpenFile("/dev/urandom", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	store, _ := trust.Open("") // A full disk must not keep a guest from starting.
	known := &callers{Listener: guest.Listener}
	guestv1.RegisterGuestServiceServer(s, &server{
		processes: newProcesses(cgroup, guest.Journal), journal: guest.Journal, callers: known, hosts: openHosts(),
		changes: guest.Changes, built: guest.Built, random: random, trust: store,
	})
	return s.Serve(known)
}

func (s *server) Sync(context.Context, *guestv1.SyncRequest) (*guestv1.SyncResponse, error) {
	unix.Sync()
	return &guestv1.SyncResponse{}, nil
}

func (s *server) Watch(req *guestv1.WatchRequest, stream guestv1.GuestService_WatchServer) error {
	return s.journal.Serve(stream.Context(), req.GetAfter(), stream.Send)
}

func toStatus(err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	code := codes.FailedPrecondition
	switch {
	case errors.Is(err, fs.ErrNotExist):
		code = codes.NotFound
	case errors.Is(err, fs.ErrPermission):
		code = codes.PermissionDenied
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.ENOMEM), errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EMFILE):
		code = codes.ResourceExhausted
	}
	return status.Error(code, strings.ToValidUTF8(err.Error(), "?"))
}
