package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	clients           = 32
	requestsSample    = 5 * time.Second
	connectionsSample = 10 * time.Second
	// Closed sockets pile up for a minute, which so many samples in a row last.
	connectionsHeld = 6
)

// againstNginx compares what a load gets from nginx by each route.
func againstNginx(load func(context.Context, route) (float64, error)) func(*rig, context.Context) (figure, error) {
	return onCourse(func(ctx context.Context, r *rig, c *course) (figure, error) {
		stop, err := c.startNginx(ctx, r)
		if err != nil {
			return figure{}, err
		}
		defer stop()
		return c.compare(ctx, r.fewRounds(), func(from route) (float64, error) { return load(ctx, from) })
	})
}

// held is the rate of new connections over a minute, and that in its last ten seconds beside that in its first.
func held(load func(context.Context, route) (float64, error)) func(*rig, context.Context) ([2]figure, error) {
	return func(r *rig, ctx context.Context) (both [2]figure, err error) {
		both[0], err = onCourse(func(ctx context.Context, r *rig, c *course) (figure, error) {
			stop, err := c.startNginx(ctx, r)
			if err != nil {
				return figure{}, err
			}
			defer stop()
			return alternate(max(1, r.rounds/10), func() (mean float64, err error) {
				var rates [connectionsHeld]float64
				for i := 0; i < len(rates) && err == nil; i++ {
					rates[i], err = load(ctx, c.proxied)
					mean += rates[i] / connectionsHeld
				}
				both[1].values, both[1].baselines = append(both[1].values, rates[connectionsHeld-1]), append(both[1].baselines, rates[0])
				return mean, errors.Join(err, c.awaitEvidence(ctx))
			}, func() (float64, error) { return load(ctx, c.direct) })
		})(r, ctx)
		return both, err
	}
}

// serverCloses is a load of connections that each carry one request.
var serverCloses = wrk("http", connectionsSample, "-H", "Connection: close")

var wrkRate = regexp.MustCompile(`Requests/sec:\s*([1-9][\d.]*)`)

// wrk is a load of requests. One that fails is an error, and so is none at all, so that refusals cannot pass for speed.
func wrk(scheme string, length time.Duration, args ...string) func(context.Context, route) (float64, error) {
	return func(ctx context.Context, from route) (float64, error) {
		cmd := exec.CommandContext(ctx, "wrk", append(args, "-t1", fmt.Sprint("-c", clients), "-d", length.String(), "--timeout", "1m", scheme+"://"+serverAddr+"/")...)
		var output strings.Builder
		cmd.Stdout, cmd.Stderr = &output, &output
		err := from.do(cmd.Run)
		match := wrkRate.FindStringSubmatch(output.String())
		if err != nil || match == nil || strings.Contains(output.String(), "Non-2xx") || strings.Contains(output.String(), "Socket errors") {
			return 0, errors.Join(err, fmt.Errorf("wrk: %s", &output))
		}
		return strconv.ParseFloat(match[1], 64)
	}
}

// hangUps is a load of connections that the client closes first, which wrk cannot make. Each then
// lingers on the proxy's host, where those that the server closes linger in the proxy's own stack.
func hangUps(ctx context.Context, from route) (float64, error) {
	var count atomic.Int64
	var running sync.WaitGroup
	errs, began := make([]error, clients), time.Now()
	for i := range errs {
		running.Go(func() {
			errs[i] = from.do(func() error {
				for ctx.Err() == nil && time.Since(began) < connectionsSample {
					if err := askAndHangUp(); err != nil {
						return err
					}
					count.Add(1)
				}
				return ctx.Err()
			})
		})
	}
	running.Wait()
	return float64(count.Load()) / time.Since(began).Seconds(), errors.Join(errs...)
}

func askAndHangUp() error {
	conn, err := (&net.Dialer{Timeout: time.Minute, KeepAlive: -1}).Dial("tcp", serverAddr+":80")
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	if _, err := io.WriteString(conn, "GET / HTTP/1.1\r\nHost: "+serverAddr+"\r\n\r\n"); err != nil {
		return err
	}
	answer := make([]byte, 0, 1024)
	for !bytes.HasSuffix(answer, []byte("\r\n\r\nhello\n")) {
		n, err := io.ReadAtLeast(conn, answer[len(answer):cap(answer)], 1)
		if answer = answer[:len(answer)+n]; err != nil {
			return fmt.Errorf("after %q: %w", answer, err)
		}
	}
	return nil
}
