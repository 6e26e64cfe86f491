package outbound

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const (
	// askTimeout is how long a scheduler has to answer, and shortTimeout the same if an earlier answer is at hand.
	askTimeout, shortTimeout = 20 * time.Second, 3 * time.Second
	keepInterval, keepRetry  = time.Minute, 2 * time.Second
)

// Terms are what a scheduler has said of one engagement.
type Terms struct {
	*meshv1.GetOutboundResponse
	// Stale means that none answers now, so this is an earlier answer.
	Stale bool
}

type kept struct {
	keepers int
	last    *meshv1.GetOutboundResponse
}

// Terms asks each time, so that a new secret or URL counts from the next request on.
func (c *Client) Terms(ctx context.Context, log evidence.LogName) (Terms, error) {
	timeout := askTimeout
	c.mu.Lock()
	k := c.kept[log]
	if k == nil {
		k = &kept{}
	} else if k.last != nil {
		timeout = shortTimeout
	}
	c.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := c.ask(ctx, log)

	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil || state.IsNotFound(err) {
		k.last = reply
	}
	if k.last == nil {
		return Terms{}, fmt.Errorf("no scheduler gives its URL and secrets: %s", status.Convert(err).Message())
	}
	return Terms{k.last, err != nil}, nil
}

// ask asks them all at once, so that one that is silent costs nothing.
func (c *Client) ask(ctx context.Context, log evidence.LogName) (*meshv1.GetOutboundResponse, error) {
	replies, failures := make(chan *meshv1.GetOutboundResponse, len(c.Schedulers)), make(chan error, len(c.Schedulers))
	for _, scheduler := range c.Schedulers {
		go func() {
			if reply, err := scheduler.GetOutbound(ctx, &meshv1.GetOutboundRequest{Tenant: log.Tenant, Engagement: log.Engagement}); err == nil {
				replies <- reply
			} else {
				failures <- err
			}
		}()
	}
	err := errors.New("the monitor's configuration names none")
	for range c.Schedulers {
		select {
		case reply := <-replies:
			return reply, nil
		case err = <-failures:
		}
	}
	return nil, err
}

// Keep holds the last answer in memory, since a control plane in trouble is no time to lose an alert.
func (c *Client) Keep(ctx context.Context, log evidence.LogName) {
	c.mu.Lock()
	if c.kept == nil {
		c.kept = map[evidence.LogName]*kept{}
	}
	if c.kept[log] == nil {
		c.kept[log] = &kept{}
	}
	k := c.kept[log]
	k.keepers++
	c.mu.Unlock()

	// The first pause lets the reader of a sealed log end without having asked.
	for pause := keepRetry; wait.Sleep(ctx, pause); {
		pause = keepInterval
		if terms, err := c.Terms(ctx, log); err != nil || terms.Stale {
			pause = keepRetry
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if k.keepers--; k.keepers == 0 {
		delete(c.kept, log)
	}
}
