package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/wait"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	killHosts, killTarget, killClients = 3, 100, 4
	sinkPort                           = 9
	packetInterval                     = time.Millisecond
	// The load runs for loadTime before a kill, after which nothing must come for silence.
	loadTime, silence, killPatience = 200 * time.Millisecond, 200 * time.Millisecond, time.Minute
)

// A sink has when the last datagram came from each host, and then the last request from each, in Unix nanoseconds.
type sink [2 * killHosts]atomic.Int64

func (s *sink) times() []int64 {
	var all []int64
	for i := range s {
		all = append(all, s[i].Load())
	}
	return all
}

// serve takes both until the lab is closed.
func (s *sink) serve(l *lab.Lab) error {
	target, err := l.AddNode(serverAddr)
	if err != nil {
		return err
	}
	socket, err := target.ListenUDP(sinkPort)
	if err != nil {
		return err
	}
	go func() {
		for host := make([]byte, 1); ; {
			if _, err := socket.Read(host); err != nil {
				return
			}
			s[host[0]].Store(time.Now().UnixNano())
		}
	}()
	return target.ServeTCP(80, func(conn *net.TCPConn) {
		for requests := bufio.NewReader(conn); ; {
			request, err := http.ReadRequest(requests)
			if err != nil {
				return
			}
			host, _ := strconv.Atoi(request.URL.RawQuery)
			s[killHosts+host].Store(time.Now().UnixNano())
			_, _ = io.WriteString(conn, "HTTP/1.1 204 No Content\r\n\r\n")
		}
	})
}

// lastPacket is the milliseconds from calling stop, while all hosts send, until the last of that arrives.
func (s *sink) lastPacket(ctx context.Context, stop func() error) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	for asked := time.Now().Add(loadTime).UnixNano(); slices.Min(s.times()) < asked; {
		if !wait.Sleep(ctx, packetInterval) {
			return 0, errors.New("not every host's traffic arrives")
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
	return 0, errors.New("traffic still arrives")
}

// kill is the 99th percentile of the time from a client's call to the last packet. On each host a stand-in sends a datagram
// each millisecond, and requests as fast as they are answered. It goes on when its VM has ended.
func (r *rig) kill(ctx context.Context) (figure, error) {
	var kills []float64
	err := r.onCluster(ctx, 3, killHosts, func(l *lab.Lab, cluster *lab.Cluster, client *firebreak.Client) error {
		arrivals := new(sink)
		err := arrivals.serve(l)
		for len(kills) < 5*r.rounds && err == nil {
			var took float64
			took, err = killOnce(ctx, cluster, client, arrivals, fmt.Sprint("kill-", len(kills)))
			kills = append(kills, took)
		}
		return err
	})
	if err != nil {
		return figure{}, err
	}
	slices.Sort(kills)
	log.Printf("  %d kills took from %.1f to %.1f ms, with a median of %.1f", len(kills), kills[0], kills[len(kills)-1], median(kills))
	return once(kills[int(math.Ceil(0.99*float64(len(kills))))-1], killTarget), nil
}

func killOnce(ctx context.Context, cluster *lab.Cluster, client *firebreak.Client, arrivals *sink, name string) (float64, error) {
	if _, err := client.CreateEngagement(ctx, "bench", fmt.Sprintf("name: %s\nexpires: 1h\nallow_emulation: true\nscope: {include: [%s]}", name, serverAddr)); err != nil {
		return 0, err
	}
	defer client.CloseEngagement(ctx, name) //nolint:errcheck // Closing the cluster ends its VMs too.
	var standIns [killHosts]*lab.StandIn
	err := inParallel(killHosts, func(host int) error {
		sandbox, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: name, Placement: on(fmt.Sprint("host", host+1))})
		if err == nil {
			standIns[host], err = cluster.StandIn(ctx, client, sandbox)
		}
		return err
	})
	var senders sync.WaitGroup
	sending, stop := context.WithCancel(ctx)
	for host, s := range standIns {
		if s != nil {
			defer s.Close()
			senders.Go(func() { sendDatagrams(sending, s, byte(host)) })
			for range killClients {
				senders.Go(func() { sendRequests(sending, s, host) })
			}
		}
	}
	defer senders.Wait()
	defer stop()
	if err != nil {
		return 0, err
	}
	return arrivals.lastPacket(ctx, func() error {
		outcome, err := client.Kill(ctx, firebreak.EngagementTarget(name), "", false)
		if err == nil && len(outcome.GetUnacknowledged()) > 0 {
			return fmt.Errorf("not every host obeyed: %v", outcome)
		}
		return err
	})
}

func sendDatagrams(ctx context.Context, from *lab.StandIn, host byte) {
	conn, err := from.DialContext(ctx, "udp", net.JoinHostPort(serverAddr, fmt.Sprint(sinkPort)))
	if err != nil {
		return // That nothing arrives is the error.
	}
	defer conn.Close()
	for wait.Sleep(ctx, packetInterval) {
		_, _ = conn.Write([]byte{host}) // A denial comes back as an error.
	}
}

func sendRequests(ctx context.Context, from *lab.StandIn, host int) {
	conn, err := from.DialContext(ctx, "tcp", serverAddr+":80")
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	for answer := make([]byte, 1024); err == nil; _, err = conn.Read(answer) {
		_, _ = fmt.Fprintf(conn, "GET /?%d HTTP/1.1\r\nHost: %s\r\n\r\n", host, serverAddr)
	}
}
