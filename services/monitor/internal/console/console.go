// Package console serves the web console from the binary. It has no authority of its own: it relays
// a fixed list of calls to a scheduler's public API, with the token of whoever has signed in. So roles
// and tenants are enforced there alone, and a revoked token ends its sessions.
package console

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
)

const (
	maxConnections  = 4096
	defaultLifetime = 12 * time.Hour
)

type console struct {
	firebreakv1.UnimplementedConsoleServiceServer

	site              site
	schedulers        *schedulers
	sessions, tickets *passes
	elsewhere         Finder
}

func newConsole(site site, through *schedulers, elsewhere Finder, lifetime time.Duration) *console {
	return &console{
		site: site, schedulers: through, elsewhere: elsewhere,
		sessions: newPasses(lifetime, idleTimeout), tickets: newPasses(ticketLifetime, ticketLifetime),
	}
}

func (c *console) routes() map[string]http.Handler {
	return map[string]http.Handler{
		"GET /": assets(), "POST /session": endpoint(c.signIn), "DELETE /session": endpoint(c.signOut), "POST /api/{call}": endpoint(c.relay),
	}
}

func (c *console) handler() http.Handler {
	mux := http.NewServeMux()
	for pattern, handler := range c.routes() {
		mux.Handle(pattern, handler)
	}
	return c.site.guard(mux)
}

// Start serves the console, if the monitor is to have one, until stop is called. It adds to mesh the
// service that makes links to it. elsewhere asks the other monitors, and here is for them to ask.
func Start(ctx context.Context, env service.Env, mesh *grpc.Server, elsewhere Finder) (here Finder, stop func(), err error) {
	config := env.Config.Console
	if config.Listen == "" {
		firebreakv1.RegisterConsoleServiceServer(mesh, absent{})
		return nowhere, func() {}, nil
	}
	through, hangUp, err := dialSchedulers(env.Credentials, env.Config.Schedulers)
	if err != nil {
		return nil, nil, err
	}
	listener, err := listen(ctx, config)
	if err != nil {
		hangUp()
		return nil, nil, err
	}
	c := newConsole(siteOf(config, listener.Addr().String()), through, elsewhere, cmp.Or(config.SessionLifetime, defaultLifetime))
	firebreakv1.RegisterConsoleServiceServer(mesh, c)
	server := &http.Server{
		Handler: c.handler(), MaxHeaderBytes: 64 << 10, ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: 30 * time.Second, WriteTimeout: callTimeout + time.Minute, IdleTimeout: time.Minute,
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			slog.Error("the console has stopped", "error", err)
		}
	})
	slog.Info("serving the console; `firebreak console` signs you in", "url", c.site.url.String())
	return c.findHere, func() {
		server.Close()
		serving.Wait()
		hangUp()
	}, nil
}

func listen(ctx context.Context, config service.ConsoleConfig) (net.Listener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", config.Listen)
	if err != nil {
		return nil, fmt.Errorf("console.listen: %w", err)
	}
	listener = netutil.LimitListener(listener, maxConnections)
	if config.Certificate == "" {
		return listener, nil
	}
	// It is read for each handshake, since restarting the monitor to renew it would stall every engagement.
	load := func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(config.Certificate, config.Certificate)
		return &pair, err
	}
	if _, err := load(nil); err != nil {
		return nil, errors.Join(fmt.Errorf("console.certificate: %w", err), listener.Close())
	}
	return tls.NewListener(listener, &tls.Config{MinVersion: tls.VersionTLS13, GetCertificate: load, NextProtos: []string{"h2", "http/1.1"}}), nil
}
