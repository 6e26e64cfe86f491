package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	messageBytes = 256
	// messagesSample is how many make one sample.
	messagesSample = 2000
	boardURL       = "http://" + guestnet.BoardName + "/topics/bench"
)

// A poster is a client with a kept-alive connection for each of its senders.
type poster struct {
	client *http.Client
	url    string
	posted atomic.Uint64
}

func newPoster(from *lab.Caller, url string) *poster {
	transport := from.Transport(lab.HTTP1)
	transport.MaxIdleConnsPerHost = clients
	return &poster{client: &http.Client{Transport: transport, Timeout: time.Minute}, url: url}
}

// post sends so many messages, and returns how many a second were acknowledged.
func (p *poster) post(ctx context.Context, count int) (float64, error) {
	text, began := bytes.Repeat([]byte("x"), messageBytes), time.Now()
	senders, ctx := errgroup.WithContext(ctx)
	senders.SetLimit(clients)
	for range count {
		senders.Go(func() error {
			req, err := http.NewRequestWithContext(ctx, http.MethodPost, p.url, bytes.NewReader(text))
			if err != nil {
				return err
			}
			response, err := p.client.Do(req)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			if answer, err := io.ReadAll(response.Body); err != nil || response.StatusCode != http.StatusCreated {
				return errors.Join(err, fmt.Errorf("%s: %.200s", response.Status, answer))
			}
			p.posted.Add(1)
			return nil
		})
	}
	err := senders.Wait()
	return float64(count) / time.Since(began).Seconds(), err
}

// A posting is a measure of the listener under posts, and a postTarget runs one.
type (
	posting    = func(to *poster, listener *lab.Service) (figure, error)
	postTarget = func(*rig, context.Context, posting) (figure, error)
)

// liftRates restarts a cluster's listener with no quota of messages or callbacks a second.
func liftRates(ctx context.Context, cluster *lab.Cluster) (*lab.Service, error) {
	listener := cluster.Service(pki.Listener, cluster.Machines[0].Name)
	listener.Stop()
	listener.Config.Listener.Board.MessagesPerSecond, listener.Config.Listener.Callbacks.PerSecond = 1e9, 1e9
	return listener, listener.Start(ctx)
}

// onBoard runs a measure with a stand-in that posts to its board.
func (r *rig) onBoard(ctx context.Context, measure posting) (figure, error) {
	return r.withCluster(ctx, func(cluster *lab.Cluster, client *firebreak.Client) (figure, error) {
		listener, err := liftRates(ctx, cluster)
		if err != nil {
			return figure{}, err
		}
		sandbox, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement, Persistent: true})
		if err != nil {
			return figure{}, err
		}
		standIn, err := cluster.StandIn(ctx, client, sandbox)
		if err != nil {
			return figure{}, err
		}
		defer standIn.Close()
		board := newPoster(&standIn.Caller, boardURL)
		defer board.client.CloseIdleConnections()
		taken, err := measure(board, listener)
		if err != nil {
			return figure{}, err
		}
		for topic, err := range client.ListTopics(ctx, engagement) {
			if err != nil || topic.GetMessageCount() == board.posted.Load() {
				return taken, err
			}
		}
		return figure{}, fmt.Errorf("the board does not have the %d messages that it acknowledged", board.posted.Load())
	})
}

func against(target postTarget, take func(*rig, context.Context, postTarget) (figure, error)) func(*rig, context.Context) (figure, error) {
	return func(r *rig, ctx context.Context) (figure, error) { return take(r, ctx, target) }
}

// postRate compares the listener with a server that only appends each message to a file and syncs it, reached directly.
func (r *rig) postRate(ctx context.Context, target postTarget) (figure, error) {
	file, err := os.CreateTemp(r.dir, "messages-")
	if err != nil {
		return figure{}, err
	}
	defer file.Close()
	const address = "198.51.100.200"
	server, err := r.lab.AddNode(address)
	if err != nil {
		return figure{}, err
	}
	defer server.Unplug() //nolint:errcheck // The next measure would say so.
	_, err = server.ServeWeb(80, nil, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if _, err := io.Copy(file, req.Body); err == nil && file.Sync() == nil {
			w.WriteHeader(http.StatusCreated)
		}
	}))
	if err != nil {
		return figure{}, err
	}
	bare := newPoster(r.lab.Direct(), "http://"+address)
	defer bare.client.CloseIdleConnections()
	return target(r, ctx, func(to *poster, _ *lab.Service) (figure, error) {
		return compare(r.fewRounds(),
			func() (float64, error) { return to.post(ctx, messagesSample) },
			func() (float64, error) { return bare.post(ctx, messagesSample) })
	})
}

// postMemory is the listener's peak in the last of many samples, beside that in the second.
func (r *rig) postMemory(ctx context.Context, target postTarget) (figure, error) {
	return target(r, ctx, func(to *poster, listener *lab.Service) (_ figure, err error) {
		var second, last float64
		for round := 0; round < r.rounds+2 && err == nil; round++ {
			last, err = peakMemory(listener.PID(), func() error {
				_, err := to.post(ctx, messagesSample)
				return err
			})
			if round == 1 {
				second = last
			}
		}
		return once(last, second), err
	})
}
