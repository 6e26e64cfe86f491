// Package monitor keeps the evidence and watches it. It takes events from the other services' spools, halts what
// strays, and shows the logs to the scheduler. No guest can reach it. Several can share one database.
package monitor

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/console"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/timeline"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/watch"
)

type server struct {
	meshv1.UnimplementedIngestServiceServer
	meshv1.UnimplementedMonitorPeerServiceServer
	meshv1.UnimplementedStoreServiceServer
	meshv1.UnimplementedSigningServiceServer
	firebreakv1.UnimplementedEventServiceServer
	firebreakv1.UnimplementedEvidenceServiceServer

	env     service.Env
	dir     string
	store   *evidence.Store
	index   *timeline.Index
	logs    *watch.Logs
	archive *evidence.Archive
	peers   *rpc.Pool
	passes  console.Finder
	// queries are each tenant's turns.
	queries evidence.Turns
}

// Main runs the monitor.
func Main(ctx context.Context, env service.Env) error {
	go service.PaceCollector(ctx)
	return run(ctx, env, ".")
}

func run(ctx context.Context, env service.Env, dir string) (err error) {
	if len(env.Config.Etcd) == 0 {
		return errors.New("etcd is required in its configuration: without it the monitor could halt nothing")
	}
	s := &server{env: env, dir: dir, peers: rpc.NewPool(env.Credentials, pki.Monitor), queries: evidence.Turns{AtOnce: queriesAtOnce}}
	defer s.peers.Close()
	var blobs *blob.Store
	if env.Config.Storage.HasS3() {
		if local, _ := os.ReadDir(filepath.Join(dir, "blobs")); len(local) > 0 && !env.Config.Storage.HasPostgres() {
			return errors.New("its database's bodies are in its directory, and storage.s3 moves none; restore a backup into a new cluster")
		}
		blobs, err = env.Config.Storage.OpenBlobs(ctx, "blobs")
	} else {
		blobs, err = blob.OpenDir(filepath.Join(dir, "blobs"))
	}
	if err != nil {
		return err
	}
	defer blobs.Close()
	place := env.Config.Storage.Databases(pki.Monitor)
	place.Dir = dir
	if s.store, err = evidence.Open(ctx, place, blobs); err != nil {
		return err
	}
	defer s.store.Close()
	env.Require("storage", s.store.Ping)
	secret, err := s.unlock(ctx)
	if err != nil {
		return err
	}
	if s.index, err = timeline.Open(ctx, filepath.Join(dir, "index.db"), s.store); err != nil {
		return err
	}
	defer s.index.Close()
	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()
	address := addressOf(ctx, listener.Addr(), env.Config.Etcd[0])
	if address == "" && s.store.Shared() {
		return errors.New("other monitors cannot be told where this one is, since no route leads to etcd; give listen one address")
	} else if address == "" {
		address = listener.Addr().String()
	}

	var attending sync.WaitGroup
	defer attending.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	admitted := make(chan struct{})
	attending.Go(func() { stop(s.attend(ctx, address, secret, admitted)) })
	if err = s.awaitAdmission(ctx, admitted); err == nil {
		err = s.serve(ctx, listener, address)
	}
	if cause := context.Cause(ctx); errors.Is(cause, errStranger) {
		return cause
	} else if ctx.Err() != nil {
		return nil // It was asked to stop.
	}
	return err
}

func (s *server) serve(ctx context.Context, listener net.Listener, address string) error {
	if err := s.store.Join(ctx, address); err != nil {
		return err
	}
	var duties sync.WaitGroup
	defer duties.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	brake := newBrake()
	s.logs = watch.New(s.store, s.index, brake.pull)
	s.archive = evidence.NewArchive(s.store, s.logs.Record)
	duties.Go(func() { s.store.Run(ctx) })
	duties.Go(func() { s.index.Run(ctx) })
	duties.Go(func() { s.logs.Run(ctx) })
	duties.Go(func() { s.finishRemovals(ctx) })
	duties.Go(func() { s.logs.Follow(ctx, "expiry", expires, s.expire) })
	duties.Go(func() { brake.keep(ctx, s.env, s.record) })
	stopOutbound, err := startOutbound(ctx, s.env, s.store, s.logs)
	defer stopOutbound()
	if err != nil {
		return err
	}

	api := rpc.NewMeshServer(s.env.Credentials)
	meshv1.RegisterIngestServiceServer(api, s)
	meshv1.RegisterMonitorPeerServiceServer(api, s)
	meshv1.RegisterStoreServiceServer(api, s)
	meshv1.RegisterSigningServiceServer(api, s)
	firebreakv1.RegisterEventServiceServer(api, s)
	firebreakv1.RegisterEvidenceServiceServer(api, s)
	passes, stopConsole, err := console.Start(ctx, s.env, api, s.findPass)
	if err != nil {
		return err
	}
	defer stopConsole()
	s.passes = passes
	s.env.Ready(listener.Addr().String())
	return rpc.Serve(ctx, api, listener)
}
