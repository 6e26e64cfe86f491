package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	idleVMs, connectionsEach = 1000, 4
	// These are the targets, in KiB.
	idleVMTarget, idleConnectionTarget = 1024, 64
	idleTime                           = 5 * time.Second
)

// idleProxy is what the proxy's private memory grows by for each of 1,000 stand-ins that have made a request, and then for
// each connection that they keep open after one. The kernel's memory for sockets is not counted.
func (r *rig) idleProxy(ctx context.Context, scheme string) ([2]figure, error) {
	both := [2]figure{{baselines: []float64{idleVMTarget}}, {baselines: []float64{idleConnectionTarget}}}
	for range r.fewestRounds() {
		_, err := onCourse(func(ctx context.Context, _ *rig, c *course) (figure, error) {
			perVM, perConnection, err := c.idle(ctx, scheme)
			both[0].values, both[1].values = append(both[0].values, perVM), append(both[1].values, perConnection)
			return figure{}, err
		})(r, ctx)
		if err != nil {
			return both, err
		}
	}
	return both, nil
}

func (r *rig) idleInTLS(ctx context.Context) ([2]figure, error) { return r.idleProxy(ctx, "https") }
func (r *rig) idlePlain(ctx context.Context) ([2]figure, error) { return r.idleProxy(ctx, "http") }

func (c *course) idle(ctx context.Context, scheme string) (perVM, perConnection float64, err error) {
	pid, err := c.proxyPID()
	_, errPlain := c.server.ServeWeb(80, nil, http.HandlerFunc(lab.Hello))
	_, errTLS := c.server.ServeWeb(443, lab.TLS(c.lab.CA.Good(serverAddr)), http.HandlerFunc(lab.Hello))
	if err = errors.Join(err, errPlain, errTLS); err != nil {
		return 0, 0, err
	}
	twins, conns := make([]*lab.StandIn, idleVMs), make([]net.Conn, idleVMs*connectionsEach)
	defer inParallel(idleVMs, func(i int) error { //nolint:errcheck // It has no error.
		for _, conn := range conns[i*connectionsEach:][:connectionsEach] {
			if conn != nil {
				conn.Close()
			}
		}
		if twins[i] != nil {
			twins[i].Close()
		}
		return nil
	})
	grown := func(n int, do func(int) error) (float64, error) {
		before, beforeErr := privateMemory(pid)
		err := errors.Join(inParallel(n, do), c.awaitEvidence(ctx))
		wait.Sleep(ctx, idleTime)
		after, afterErr := privateMemory(pid)
		return (after - before) * 1024 / float64(n), errors.Join(err, beforeErr, afterErr)
	}
	perVM, err = grown(idleVMs, func(i int) (err error) {
		if twins[i], err = c.standIn.Twin(ctx, fmt.Sprint("sb-idle", i)); err != nil {
			return err
		}
		conn, err := askOnce(ctx, route{twins[i].Do, c.standIn.Roots}, scheme)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	if err != nil {
		return 0, 0, err
	}
	perConnection, err = grown(len(conns), func(i int) (err error) {
		conns[i], err = askOnce(ctx, route{twins[i/connectionsEach].Do, c.standIn.Roots}, scheme)
		return err
	})
	return perVM, perConnection, err
}

// askOnce returns a connection on which a request has been answered.
func askOnce(ctx context.Context, from route, scheme string) (net.Conn, error) {
	conn, err := from.dial(ctx, scheme)
	if err != nil {
		return nil, err
	}
	_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: "+serverAddr+"\r\n\r\n") // Or else no answer comes.
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err == nil && (response.Body.Close() != nil || response.StatusCode != http.StatusOK) {
		err = errors.New(response.Status)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// inParallel calls do for each number below n, a few at a time.
func inParallel(n int, do func(int) error) error {
	var group errgroup.Group
	group.SetLimit(8)
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}
