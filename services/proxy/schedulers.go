package proxy

import (
	"context"
	"errors"

	"google.golang.org/grpc"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// schedulers are where keys come from. Any of them can answer.
type schedulers []*grpc.ClientConn

func dialSchedulers(env service.Env) (all schedulers, err error) {
	for _, address := range env.Config.Schedulers {
		conn, err := rpc.Dial(env.Credentials, pki.Scheduler, address)
		if err != nil {
			all.Close()
			return nil, err
		}
		all = append(all, conn)
	}
	return all, nil
}

func (all schedulers) Close() {
	for _, conn := range all {
		conn.Close()
	}
}

// GetKeys asks them all at once, so that one that is silent costs nothing.
func (all schedulers) GetKeys(ctx context.Context, req *meshv1.GetKeysRequest, options ...grpc.CallOption) (*meshv1.GetKeysResponse, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	replies, failures := make(chan *meshv1.GetKeysResponse, len(all)), make(chan error, len(all))
	for _, conn := range all {
		go func() {
			if reply, err := meshv1.NewKeyServiceClient(conn).GetKeys(ctx, req, options...); err == nil {
				replies <- reply
			} else {
				failures <- err
			}
		}()
	}
	err := errors.New("the proxy's configuration names no schedulers")
	for range all {
		select {
		case reply := <-replies:
			return reply, nil
		case err = <-failures:
		}
	}
	return nil, err
}
