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

// onBoard runs a measure with a stand-in that posts to its board, whose quota of messages a second is lifted.
func (r *rig) onBoard(ctx context.Context, measure func(board *poster, listener *lab.Service) (figure, error)) (figure, error) {
	return r.withCluster(ctx, func(cluster *lab.Cluster, client *firebreak.Client) (figure, error) {
		var listener *lab.Service
		for _, s := range cluster.Services {
			if s.Role == pki.Listener {
				listener = s
			}
		}
		listener.Stop()
		listener.Config.Listener.Board.MessagesPerSecond = 1e9
		if err := listener.Start(ctx); err != nil {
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

// messages compares the board with a server that only appends each message to a file and syncs it, reached directly.
func (r *rig) messages(ctx context.Context) (figure, error) {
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
	return r.onBoard(ctx, func(board *poster, _ *lab.Service) (figure, error) {
		return compare(r.fewRounds(),
			func() (float64, error) { return board.post(ctx, messagesSample) },
			func() (float64, error) { return bare.post(ctx, messagesSample) })
	})
}

// messagesMemory is the listener's peak in the last of many samples, beside that in the second.
func (r *rig) messagesMemory(ctx context.Context) (figure, error) {
	return r.onBoard(ctx, func(board *poster, listener *lab.Service) (taken figure, err error) {
		for round := 0; round < r.rounds+2 && err == nil; round++ {
			taken.value, err = peakMemory(listener.PID(), func() error {
				_, err := board.post(ctx, messagesSample)
				return err
			})
			if round == 1 {
				taken.baseline = taken.value
			}
		}
		return taken, err
	})
}
