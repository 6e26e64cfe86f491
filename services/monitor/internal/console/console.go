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
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
)

const (
	maxConnections  = 4096
	defaultLifetime = 12 * time.Hour
)

type console struct {
	firebreakv1.UnimplementedConsoleServiceServer

	site              site
	scheduler         grpc.ClientConnInterface
	sessions, tickets *passes
}

func newConsole(site site, scheduler grpc.ClientConnInterface, lifetime time.Duration) *console {
	return &console{site: site, scheduler: scheduler, sessions: newPasses(lifetime, idleTimeout), tickets: newPasses(ticketLifetime, ticketLifetime)}
}

func (c *console) handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /", assets())
	mux.Handle("POST /session", endpoint(c.signIn))
	mux.Handle("DELETE /session", endpoint(c.signOut))
	mux.Handle("POST /api/{call}", endpoint(c.relay))
	return c.site.guard(mux)
}

// Start serves the console, if the monitor is to have one, until stop is called. It adds to mesh the
// service that makes links to it.
func Start(ctx context.Context, env service.Env, mesh *grpc.Server) (stop func(), err error) {
	config := env.Config.Console
	if config.Listen == "" {
		firebreakv1.RegisterConsoleServiceServer(mesh, absent{})
		return func() {}, nil
	}
	scheduler, err := dialSchedulers(env.Credentials, env.Config.Schedulers)
	if err != nil {
		return nil, err
	}
	listener, err := listen(ctx, config)
	if err != nil {
		return nil, errors.Join(err, scheduler.Close())
	}
	c := newConsole(siteOf(config, listener.Addr().String()), scheduler, cmp.Or(config.SessionLifetime, defaultLifetime))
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
	return func() {
		server.Close()
		serving.Wait()
		scheduler.Close()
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

// dialSchedulers connects to the first that answers.
func dialSchedulers(creds *pki.Credentials, addresses []string) (*grpc.ClientConn, error) {
	if len(addresses) == 0 {
		return nil, errors.New("schedulers is required with console.listen: the console works through their API")
	}
	var all resolver.State
	for _, address := range addresses {
		all.Addresses = append(all.Addresses, resolver.Address{Addr: address})
	}
	fixed := manual.NewBuilderWithScheme("passthrough") // In place of rpc.Dial's, which knows one address.
	fixed.InitialState(all)
	return rpc.Dial(creds, pki.Scheduler, addresses[0], grpc.WithResolvers(fixed))
}
