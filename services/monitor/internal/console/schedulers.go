package console

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
)

// readPatience is how long a scheduler has for a read before the next is asked. A page waits for 8 s.
const readPatience = 4 * time.Second

// schedulers keeps to one for as long as it answers. It is safe for concurrent use.
type schedulers struct {
	conns    []grpc.ClientConnInterface
	patience time.Duration
	current  atomic.Int64
}

func dialSchedulers(creds *pki.Credentials, addresses []string) (s *schedulers, hangUp func(), err error) {
	if len(addresses) == 0 {
		return nil, nil, errors.New("schedulers is required with console.listen: the console works through their API")
	}
	var conns []*grpc.ClientConn
	s, hangUp = &schedulers{patience: readPatience}, func() {
		for _, conn := range conns {
			conn.Close()
		}
	}
	for _, address := range addresses {
		conn, err := rpc.Dial(creds, pki.Scheduler, address)
		if err != nil {
			hangUp()
			return nil, nil, err
		}
		conn.Connect() // So that a halt finds it open.
		conns, s.conns = append(conns, conn), append(s.conns, conn)
	}
	return s, hangUp, nil
}

// invoke asks each in turn. What may have taken effect at one goes to the next only if it is a halt, which is safe to repeat.
func (s *schedulers) invoke(ctx context.Context, c call, request, reply any) (err error) {
	halts := c.method == firebreakv1.HaltService_Pause_FullMethodName || c.method == firebreakv1.HaltService_Kill_FullMethodName
	first, count := s.current.Load(), int64(len(s.conns))
	for tried := range count {
		i, patience := (first+tried)%count, callTimeout
		if !c.outlasts && tried < count-1 {
			patience = s.patience
		}
		var reached peer.Peer
		bounded, cancel := context.WithTimeout(ctx, patience)
		err = s.conns[i].Invoke(bounded, c.method, request, reply, grpc.Peer(&reached))
		cancel()
		if code := status.Code(err); (code != codes.Unavailable && code != codes.DeadlineExceeded) || ctx.Err() != nil {
			break
		}
		if s.current.CompareAndSwap(i, (i+1)%count); c.outlasts && !halts && reached.Addr != nil {
			break
		}
	}
	return err
}
