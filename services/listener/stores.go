package listener

import (
	"bufio"
	"context"
	"database/sql"
	"errors"
	"io"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/board"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
	"github.com/firebreak-dev/firebreak/services/listener/internal/virtual"
)

const pieceBytes = 256 << 10

// A store is one of the listener's databases.
type store interface {
	io.Closer
	Shelf() *shelf.Shelf
	Purge(ctx context.Context, tenant string) error
	Measure(ctx context.Context, tenant string, tally shelf.Tally) error
}

// stores are all of them. None refers to another.
type stores struct {
	meshv1.UnimplementedStoreServiceServer
	boards  *board.Service
	inbox   *inbox.Inbox
	virtual *virtual.Service
	// all is in the order of a dump.
	all []store
}

// openStores waits for a database that is down, since services start in any order.
func openStores(ctx context.Context, place database.Place, config service.ListenerConfig, engagements *standing.Registry, etcd *state.Store) (*stores, error) {
	for told := false; ; told = true {
		s := &stores{}
		err := s.open(ctx, place, config, engagements, etcd)
		if err == nil {
			return s, nil
		}
		if s.close(); !errors.Is(err, database.ErrUnavailable) || !wait.Sleep(ctx, time.Second) {
			return nil, err
		}
		if !told {
			slog.Warn("waiting for the database", "error", err)
		}
	}
}

func (s *stores) open(ctx context.Context, place database.Place, config service.ListenerConfig, engagements *standing.Registry, etcd *state.Store) (err error) {
	if s.boards, err = board.Open(ctx, place, engagements, etcd, config.Board); err != nil {
		return err
	}
	s.all = append(s.all, s.boards)
	if s.inbox, err = inbox.Open(ctx, place, config); err != nil {
		return err
	}
	s.all = append(s.all, s.inbox)
	if s.virtual, err = virtual.Open(ctx, place, etcd); err != nil {
		return err
	}
	s.all = append(s.all, s.virtual)
	return nil
}

func (s *stores) close() {
	for _, one := range s.all {
		one.Close()
	}
}

func (s *stores) PurgeStore(ctx context.Context, req *meshv1.PurgeStoreRequest) (*meshv1.PurgeStoreResponse, error) {
	for _, one := range s.all {
		if err := one.Purge(ctx, req.GetTenant()); err != nil {
			return nil, err
		}
		if err := one.Shelf().Scrub(ctx); err != nil {
			return nil, err
		}
	}
	return &meshv1.PurgeStoreResponse{}, nil
}

func (s *stores) MeasureStore(ctx context.Context, req *meshv1.MeasureStoreRequest) (*meshv1.MeasureStoreResponse, error) {
	found := map[string]*meshv1.Stored{}
	for _, one := range s.all {
		err := one.Measure(ctx, req.GetTenant(), func(engagement string, records, bytes uint64) {
			found[engagement] = &meshv1.Stored{Records: found[engagement].GetRecords() + records, Bytes: found[engagement].GetBytes() + bytes}
		})
		if err != nil {
			return nil, err
		}
	}
	return &meshv1.MeasureStoreResponse{Engagements: found}, nil
}

// DumpStore sends one database's dump after another.
func (s *stores) DumpStore(_ *meshv1.DumpStoreRequest, stream meshv1.StoreService_DumpStoreServer) error {
	for _, one := range s.all {
		if err := one.Shelf().Dump(stream.Context(), dumpWriter{stream}, nil); err != nil {
			return err
		}
	}
	return nil
}

type dumpWriter struct {
	stream meshv1.StoreService_DumpStoreServer
}

func (w dumpWriter) Write(data []byte) (int, error) {
	for piece := range slices.Chunk(data, pieceBytes) {
		if err := w.stream.Send(&meshv1.DumpStoreResponse{Data: slices.Clone(piece)}); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

// LoadStore loads each database inside the transaction of the one before, so none is committed until the
// sender has ended the stream in good order.
func (s *stores) LoadStore(stream meshv1.StoreService_LoadStoreServer) error {
	from := bufio.NewReader(&dumpReader{stream: stream})
	// A caller who leaves is noticed by the reads. Once the first is committed, the rest must follow.
	ctx := context.WithoutCancel(stream.Context())
	load := func(tx *sql.Tx) error {
		if _, err := from.Peek(1); err == nil {
			return status.Error(codes.InvalidArgument, "the dump goes on after its end")
		} else if !errors.Is(err, io.EOF) {
			return err
		}
		return virtual.Restored(ctx, tx)
	}
	for _, one := range slices.Backward(s.all) {
		rest := load
		load = func(*sql.Tx) error {
			return one.Shelf().Load(ctx, from, nil, func(tx *sql.Tx) error {
				filled, err := one.Shelf().HasRows(ctx, tx)
				if err == nil {
					err = rest(tx)
				}
				// A plain refusal would be taken to mean that an earlier try had loaded all of it.
				if filled && errors.Is(err, database.ErrNotEmpty) {
					return status.Error(codes.DataLoss, "some of its databases are not empty, and others lack the dump; empty its storage, and restore again")
				}
				return err
			})
		}
	}
	if err := load(nil); err != nil {
		return err
	}
	return stream.SendAndClose(&meshv1.LoadStoreResponse{})
}

type dumpReader struct {
	stream meshv1.StoreService_LoadStoreServer
	left   []byte
}

func (r *dumpReader) Read(into []byte) (int, error) {
	for len(r.left) == 0 {
		piece, err := r.stream.Recv()
		if err != nil {
			return 0, err
		}
		r.left = piece.GetData()
	}
	n := copy(into, r.left)
	r.left = r.left[n:]
	return n, nil
}
