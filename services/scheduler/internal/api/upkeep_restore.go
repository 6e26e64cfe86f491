package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/token"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// maxRestoredBytes bounds a backup's records, which are held in memory. It is the largest quota of etcd's.
const maxRestoredBytes = 8 << 30

// RestoreBackup has three stores to fill, and no transaction across them. So it commits to none before it has read
// all of the backup, and notes in etcd how far it has got. etcd's records go last, since services act on them.
func (s *Server) RestoreBackup(stream firebreakv1.UpkeepService_RestoreBackupServer) error {
	var reply *firebreakv1.RestoreBackupResponse
	contents, err := backup.NewReader(backup.Receiver(stream.Recv))
	if err == nil {
		err = s.Fleet.Keys.Steadily(stream.Context(), func(ctx context.Context) (err error) {
			reply, err = s.restore(ctx, contents, auth.From(ctx).Token.GetId())
			return err
		})
	}
	if errors.Is(err, backup.ErrInvalid) {
		return status.Error(codes.InvalidArgument, strings.ToValidUTF8(err.Error(), "?"))
	} else if err != nil {
		return err
	}
	return stream.SendAndClose(reply)
}

func (s *Server) restore(ctx context.Context, contents *backup.Reader, actor string) (*firebreakv1.RestoreBackupResponse, error) {
	ctx, cancel := context.WithCancel(ctx) // A dump that is not committed by then is dropped.
	defer cancel()
	progress, err := s.progressOf(ctx, contents.Header.GetId())
	if err != nil {
		return nil, err
	}
	adopter, err := s.Fleet.Keys.Adopter(ctx, contents.Header.GetSealingKeys())
	if err != nil {
		return nil, err
	}
	plan := newRestoration(s.Store, contents.Header, adopter, actor)
	monitor, listener := &loader{role: pki.Monitor}, &loader{role: pki.Listener}
	if err = monitor.open(ctx, s.Fleet.Monitor, progress); err == nil && contents.Header.GetHasListener() {
		err = listener.open(ctx, s.Fleet.Listener, progress)
	}
	if err != nil {
		return nil, err
	}
	size := 0
	for piece, err := range contents.Pieces() {
		switch p := piece.GetPiece().(type) {
		case *meshv1.BackupPiece_Record:
			if size += proto.Size(p.Record); size > maxRestoredBytes {
				return nil, fmt.Errorf("%w: its records take more than %d GiB", backup.ErrInvalid, maxRestoredBytes>>30)
			}
			err = plan.add(p.Record)
		case *meshv1.BackupPiece_Monitor:
			err = monitor.send(p.Monitor)
		case *meshv1.BackupPiece_Listener:
			err = listener.send(p.Listener)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, l := range []*loader{monitor, listener} {
		if err := l.commit(ctx, s.Store, progress); err != nil {
			return nil, err
		}
	}
	fault.Point("restore.loaded")
	if err := s.storeRestored(ctx, plan); err != nil {
		return nil, err
	}
	return plan.reply, s.Store.Restoring().Delete(ctx, state.Only)
}

// progressOf returns how far a backup has been restored, or an error if it may not be.
func (s *Server) progressOf(ctx context.Context, id string) (*meshv1.RestoreProgress, error) {
	progress, err := s.Store.Restoring().Get(ctx, state.Only)
	if err == nil && progress.GetBackup() != id {
		return nil, status.Errorf(codes.FailedPrecondition, "the cluster has part of another backup, %.64q; restore that one, or make a new cluster", progress.GetBackup())
	}
	if !state.IsNotFound(err) {
		return progress, err
	}
	revision, err := s.Store.Now(ctx)
	if err != nil {
		return nil, err
	}
	for r, err := range s.Store.Dump(ctx, revision) {
		if err != nil {
			return nil, err
		}
		// An empty cluster has hosts, the default tenant, and tokens to call it with.
		isToken := r.GetTable() == s.Store.Tokens.Name() && strings.HasPrefix(r.GetKey(), token.DefaultTenant+"/")
		if r.GetTable() != s.Store.Hosts.Name() && r.GetKey() != token.DefaultTenant && !isToken {
			return nil, status.Errorf(codes.FailedPrecondition, "the cluster is not empty: its %s include %q; restore into a new one", r.GetTable(), r.GetKey())
		}
	}
	return &meshv1.RestoreProgress{Backup: id}, nil
}

// storeRestored puts the halts in force before there is anything for them to cover.
func (s *Server) storeRestored(ctx context.Context, plan *restoration) error {
	halts, rest := plan.records()
	err := s.Store.Load(ctx, halts)
	if err == nil {
		err = s.Store.HaltChanges.Put(ctx, state.HaltChangesKey, &emptypb.Empty{})
	}
	if err == nil {
		err = s.Store.Load(ctx, rest)
	}
	if err != nil {
		return err
	}
	fault.Point("restore.stored")
	for key, events := range plan.events {
		for _, event := range events {
			if err := s.Fleet.Record(ctx, key[0], key[1], event); err != nil {
				return err
			}
		}
	}
	return nil
}

// A loader gives one service its dump.
type loader struct {
	role pki.Role
	// stream is nil if the service has it already.
	stream meshv1.StoreService_LoadStoreClient
	// asked means that an earlier restore may have had it committed.
	asked bool
}

func (l *loader) open(ctx context.Context, conn grpc.ClientConnInterface, progress *meshv1.RestoreProgress) (err error) {
	if slices.Contains(progress.GetLoaded(), string(l.role)) {
		return nil
	}
	l.asked = slices.Contains(progress.GetAsked(), string(l.role))
	if l.stream, err = meshv1.NewStoreServiceClient(conn).LoadStore(ctx); err != nil {
		return failedIn(l.role, err)
	}
	return nil
}

func (l *loader) send(data []byte) error {
	if l.stream == nil {
		return nil
	}
	err := l.stream.Send(&meshv1.LoadStoreRequest{Data: data})
	if errors.Is(err, io.EOF) { // It has answered before the end.
		if _, err = l.stream.CloseAndRecv(); err == nil || l.hadIt(err) {
			l.stream = nil
			return nil
		}
	}
	if err != nil {
		return failedIn(l.role, err)
	}
	return nil
}

func isRefusal(err error) bool {
	return status.Code(err) == codes.FailedPrecondition || status.Code(err) == codes.AlreadyExists
}

// hadIt reports whether a service refuses the dump because it has that very one.
func (l *loader) hadIt(err error) bool { return l.asked && isRefusal(err) }

func (l *loader) commit(ctx context.Context, store *state.Store, progress *meshv1.RestoreProgress) error {
	if l.stream == nil {
		return nil
	}
	before := proto.CloneOf(progress)
	if !l.asked {
		progress.Asked = append(progress.Asked, string(l.role))
	}
	if err := store.Restoring().Put(ctx, state.Only, progress); err != nil {
		return err
	}
	_, err := l.stream.CloseAndRecv()
	if err == nil || l.hadIt(err) {
		fault.Point("restore.committed")
		progress.Loaded = append(progress.Loaded, string(l.role))
		return store.Restoring().Put(ctx, state.Only, progress)
	}
	var undone error
	switch {
	case rpc.InDoubt(err):
	case len(before.GetAsked()) == 0:
		undone = store.Restoring().Delete(ctx, state.Only)
	default:
		undone = store.Restoring().Put(ctx, state.Only, before)
	}
	return cmp.Or(undone, failedIn(l.role, err))
}
