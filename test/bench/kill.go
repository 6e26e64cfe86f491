package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/wait"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	killHosts             = 3
	sinkAddr, sinkPort    = "198.51.100.2", 9
	packetInterval        = time.Millisecond
	silence, killPatience = 500 * time.Millisecond, time.Minute
)

// A sink has when the last datagram came from each host, in Unix nanoseconds.
type sink [killHosts]atomic.Int64

func (s *sink) times() []int64 {
	var all []int64
	for i := range s {
		all = append(all, s[i].Load())
	}
	return all
}

// lastPacket is the milliseconds from calling stop, while all hosts send, to the last datagram from any.
func (s *sink) lastPacket(ctx context.Context, stop func() error) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	for asked := time.Now().UnixNano(); slices.Min(s.times()) < asked; {
		if !wait.Sleep(ctx, packetInterval) {
			return 0, errors.New("not every host's datagrams arrive")
		}
	}
	began := time.Now()
	if err := stop(); err != nil {
		return 0, err
	}
	for wait.Sleep(ctx, silence) {
		if last := time.Unix(0, slices.Max(s.times())); time.Since(last) >= silence {
			return float64(max(last.Sub(began), 0).Microseconds()) / 1000, nil
		}
	}
	return 0, errors.New("datagrams still arrive")
}

// kill is the 99th percentile of the time from a client's call to the last packet, beside that for an update
// that empties the scope. A stand-in sends from each host, and goes on when its VM has ended.
func (r *rig) kill(ctx context.Context) (figure, error) {
	dir, err := os.MkdirTemp(r.dir, "cluster-")
	if err != nil {
		return figure{}, err
	}
	l, err := lab.New()
	if err != nil {
		return figure{}, err
	}
	defer l.Close()
	cluster, err := l.StartCluster(ctx, lab.ClusterOptions{Program: r.prefix.Program(), Dir: dir, Driver: r.driver, Controls: 3, Hosts: killHosts})
	if err != nil {
		return figure{}, err
	}
	defer cluster.Close()
	client, err := cluster.Client()
	if err != nil {
		return figure{}, err
	}
	defer client.Close()
	target, err := l.AddNode(sinkAddr)
	if err != nil {
		return figure{}, err
	}
	socket, err := target.ListenUDP(sinkPort)
	if err != nil {
		return figure{}, err
	}
	arrivals := new(sink)
	go func() { // It ends with the lab.
		for host := make([]byte, 1); ; {
			if _, err := socket.Read(host); err != nil {
				return
			}
			arrivals[host[0]].Store(time.Now().UnixNano())
		}
	}()

	var kills, updates []float64
	for round := range 4 * r.rounds {
		one, err := killOnce(ctx, cluster, client, arrivals, fmt.Sprint("kill-", round))
		if err != nil {
			return figure{}, err
		}
		kills, updates = append(kills, one.value), append(updates, one.baseline)
	}
	log.Printf("kill: %d samples, with medians of %.1f and %.1f ms", len(kills), percentile(kills, 50), percentile(updates, 50))
	return figure{percentile(kills, 99), percentile(updates, 99)}, nil
}

// percentile goes by nearest rank.
func percentile(samples []float64, p float64) float64 {
	return slices.Sorted(slices.Values(samples))[int(math.Ceil(p/100*float64(len(samples))))-1]
}

func killOnce(ctx context.Context, cluster *lab.Cluster, client *firebreak.Client, arrivals *sink, name string) (f figure, err error) {
	file := func(include string) string {
		return fmt.Sprintf("name: %s\nexpires: 1h\nallow_emulation: true\nscope: {include: [%s]}", name, include)
	}
	rescope := func(include string) error {
		_, err := client.UpdateEngagement(ctx, "bench", file(include))
		return err
	}
	if _, err := client.CreateEngagement(ctx, "bench", file(sinkAddr)); err != nil {
		return f, err
	}
	defer client.CloseEngagement(ctx, name) //nolint:errcheck // Closing the cluster ends its VMs too.
	var senders sync.WaitGroup
	defer senders.Wait()
	sending, stop := context.WithCancel(ctx)
	defer stop()
	var starting errgroup.Group
	for host := range killHosts {
		starting.Go(func() error {
			placement := &firebreakv1.Placement{Labels: map[string]string{"name": fmt.Sprint("host", host+1)}}
			sandbox, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: name, Placement: placement})
			if err != nil {
				return err
			}
			s, err := cluster.StandIn(ctx, client, sandbox)
			if err != nil {
				return err
			}
			conn, err := s.DialContext(ctx, "udp", net.JoinHostPort(sinkAddr, fmt.Sprint(sinkPort)))
			if err != nil {
				s.Close()
				return err
			}
			senders.Go(func() {
				defer s.Close()
				defer conn.Close()
				for wait.Sleep(sending, packetInterval) {
					_, _ = conn.Write([]byte{byte(host)}) // A denial comes back as an error.
				}
			})
			return nil
		})
	}
	if err := starting.Wait(); err != nil {
		return f, err
	}
	if f.baseline, err = arrivals.lastPacket(ctx, func() error { return rescope("") }); err != nil {
		return f, err
	}
	if err := rescope(sinkAddr); err != nil {
		return f, err
	}
	f.value, err = arrivals.lastPacket(ctx, func() error {
		outcome, err := client.Kill(ctx, firebreak.EngagementTarget(name), "", false)
		if err == nil && len(outcome.GetUnacknowledged()) > 0 {
			return fmt.Errorf("not every host obeyed: %v", outcome)
		}
		return err
	})
	return f, err
}
