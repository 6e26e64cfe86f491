package api

import (
	"cmp"
	"context"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// backupFlushTimeout is how long a backup waits, in all, for the events that hosts still hold.
const backupFlushTimeout = 30 * time.Second

// failedIn says which service an error is from, and keeps its code.
func failedIn(role pki.Role, err error) error {
	return status.Errorf(status.Code(err), "the %s: %s", role, status.Convert(err).Message())
}

// BackUp reads etcd before the dumps, so that the evidence is never older than the records.
func (s *Server) BackUp(_ *firebreakv1.BackUpRequest, stream firebreakv1.UpkeepService_BackUpServer) error {
	ctx := stream.Context()
	if _, err := s.Store.Restoring().Get(ctx, state.Only); !state.IsNotFound(err) {
		return cmp.Or(err, status.Error(codes.FailedPrecondition, "a restore has not finished; run `firebreak cluster restore` again"))
	}
	// One that has ever run counts, so that a listener which is down fails the backup.
	hasListener, err := s.Fleet.HasListener(ctx)
	if err != nil {
		return err
	}
	header := &meshv1.BackupHeader{Id: ids.New("backup"), CreateTime: timestamppb.Now(), HasListener: hasListener}
	if header.Revision, header.SealingKeys, err = s.Fleet.Keys.Moment(ctx); err != nil {
		return err
	}
	w, err := backup.NewWriter(backup.Sender(func(data []byte) error { return stream.Send(&firebreakv1.BackUpResponse{Data: data}) }), header)
	if err != nil {
		return err
	}
	write := func(record *meshv1.BackupRecord) error {
		return w.Write(&meshv1.BackupPiece{Piece: &meshv1.BackupPiece_Record{Record: record}})
	}
	var open []state.Key
	for record, err := range s.Store.Dump(ctx, header.GetRevision()) {
		if s.isOpen(record) {
			open = append(open, strings.Split(record.GetKey(), "/"))
		}
		if err == nil {
			err = write(record)
		}
		if err != nil {
			return err
		}
	}
	if !s.flushAll(ctx) {
		if err := stream.Send(&firebreakv1.BackUpResponse{Notices: []string{"not every host confirmed that it had sent its events, so the latest may be missing"}}); err != nil {
			return err
		}
	}
	err = dump(ctx, pki.Monitor, s.Fleet.Monitor, func(data []byte) error {
		return w.Write(&meshv1.BackupPiece{Piece: &meshv1.BackupPiece_Monitor{Monitor: data}})
	})
	if err == nil && header.GetHasListener() {
		err = dump(ctx, pki.Listener, s.Fleet.Listener, func(data []byte) error {
			return w.Write(&meshv1.BackupPiece{Piece: &meshv1.BackupPiece_Listener{Listener: data}})
		})
	}
	for i := 0; i < len(open) && err == nil; i++ {
		var record *meshv1.BackupRecord
		if record, err = s.endedSince(ctx, open[i]); record != nil {
			err = write(record)
		}
	}
	if err != nil {
		return err
	}
	return w.Close()
}

// isOpen reports whether a record is a tenant's, or an engagement's that is not closed.
func (s *Server) isOpen(record *meshv1.BackupRecord) bool {
	e := &firebreakv1.Engagement{}
	return record.GetTable() == s.Store.Tenants.Name() ||
		(record.GetTable() == s.Store.Engagements.Name() && proto.Unmarshal(record.GetValue(), e) == nil && !engagement.Closed(e))
}

// endedSince returns a record to follow that of a tenant or an engagement, if it has been purged or closed while the dumps were
// made. They may have that or not, so the cluster that is restored must finish it. Otherwise it would run with a sealed log.
func (s *Server) endedSince(ctx context.Context, key state.Key) (ended *meshv1.BackupRecord, err error) {
	var record proto.Message
	table := s.Store.Tenants.Name()
	if len(key) == 1 {
		tenant, err := s.Store.Tenants.Get(ctx, key)
		if !state.IsNotFound(err) && !tenant.GetPurging() {
			return nil, err
		}
		record = &firebreakv1.Tenant{Name: key[0], Purging: true}
	} else {
		e, err := s.Store.Engagements.Get(ctx, key)
		if !engagement.Closed(e) {
			return nil, state.IgnoreNotFound(err)
		}
		e.State, table, record = firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSING, s.Store.Engagements.Name(), e
	}
	ended = &meshv1.BackupRecord{Table: table, Key: strings.Join(key, "/")}
	ended.Value, err = proto.Marshal(record)
	return ended, err
}

// flushAll reports whether the monitor has all that has been recorded for the open engagements.
func (s *Server) flushAll(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, backupFlushTimeout)
	defer cancel()
	var flushing errgroup.Group
	flushing.SetLimit(8)
	listed := true
	for entry, err := range s.Store.Engagements.List(ctx, nil, "") {
		if listed = err == nil; listed && !engagement.Closed(entry.Record) {
			flushing.Go(func() error { return s.Fleet.Flush(ctx, entry.Record.GetTenant(), entry.Record.GetName()) })
		}
	}
	return flushing.Wait() == nil && listed
}

func dump(ctx context.Context, role pki.Role, conn grpc.ClientConnInterface, to backup.Sender) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := meshv1.NewStoreServiceClient(conn).DumpStore(ctx, &meshv1.DumpStoreRequest{})
	if err == nil {
		err = rpc.Relay(stream.Recv, func(part *meshv1.DumpStoreResponse) error {
			_, err := to.Write(part.GetData())
			return err
		})
	}
	if err != nil {
		return failedIn(role, err)
	}
	return nil
}
