// Package forward is the HTTP proxy through which a staging target sends its egress. It finds out whose
// a request is, and hands its connection to that engagement's outpost, which judges it as a replica's.
//
// A request reads top to bottom in Proxy.serve. A Proxy is safe for concurrent use.
package forward

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/time/rate"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/gateway"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/standing"
)

const (
	// headTimeout bounds the wait for a request's head, and for a client that has been refused.
	headTimeout  = 10 * time.Second
	idleTimeout  = time.Minute
	maxHeadBytes = 64 << 10
)

// quiet drops what net/http says of clients that go away.
var quiet = log.New(io.Discard, "", 0)

// A Proxy is one host's forward proxy. Set the exported fields, and then call Start.
type Proxy struct {
	Host        string
	Store       *state.Store
	Engagements *standing.Registry
	Upstream    gateway.Upstream
	Schedulers  meshv1.KeyServiceClient

	sources  sources
	warnings rate.Sometimes
	workers  sync.WaitGroup

	mu       sync.Mutex
	stations map[[2]string]*station
	stopped  bool
}

// Start serves the configured address, if there is one. stop returns once every flow is cut and recorded.
func (p *Proxy) Start(ctx context.Context, config service.ForwardConfig) (stop func(), err error) {
	if config == (service.ForwardConfig{}) {
		return func() {}, nil
	}
	if config.Listen == "" {
		return nil, errors.New("proxy.forward.listen is required with a certificate")
	}
	l := &listener{sources: &p.sources}
	if file := config.Certificate; file != "" {
		certificate, err := tls.LoadX509KeyPair(file, file)
		if err != nil {
			return nil, fmt.Errorf("proxy.forward.certificate must name a file in the proxy's directory, with a certificate and its key in PEM: %w", err)
		}
		l.tls = &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	}
	if l.Listener, err = new(net.ListenConfig).Listen(ctx, "tcp", config.Listen); err != nil {
		return nil, fmt.Errorf("proxy.forward.listen: %w", err)
	}
	p.stations, p.warnings.Interval = map[[2]string]*station{}, time.Second
	server := &http.Server{
		Handler: p, ReadHeaderTimeout: headTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeadBytes, ErrorLog: quiet, DisableGeneralOptionsHandler: true,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, clientKey{}, conn)
		},
	}
	p.workers.Go(func() { _ = server.Serve(l) })
	return func() {
		server.Close()
		p.closeStations()
		p.workers.Wait()
	}, nil
}

type clientKey struct{}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := p.serve(w, r); err != nil {
		refuse(w, err)
	}
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) error {
	from := r.Context().Value(clientKey{}).(*client) //nolint:forcetypeassert // The listener makes no other.
	s, err := p.signIn(r, from)
	if err != nil {
		return err
	}
	defer s.leave()
	// A client that has stopped reading must not keep its place after that.
	defer context.AfterFunc(s.life, func() { _ = from.SetWriteDeadline(time.Now().Add(headTimeout)) })()
	to, err := destinationOf(r)
	if err != nil {
		return refusal{http.StatusBadRequest, err.Error()}
	}
	admit := func() (func(mediate.Conn), error) { return s.admit(to) }
	if r.Method == http.MethodConnect {
		return tunnel(w, from, admit)
	}
	return relay(w, r, admit)
}

func destinationOf(r *http.Request) (scope.Destination, error) {
	connect := r.Method == http.MethodConnect
	if !connect && (r.URL.Scheme != "http" || r.URL.Host == "") {
		return scope.Destination{}, errors.New("this is a forward proxy: ask for a whole http:// URL, or use CONNECT")
	}
	to, err := scope.ParseDestination(r.URL.Host)
	switch {
	case err != nil:
		return to, fmt.Errorf("the destination cannot be read: %w", err)
	case to.Port == 0 && connect:
		return to, errors.New("CONNECT takes HOST:PORT")
	case to.Port == 0:
		to.Port = 80
	}
	return to, nil
}

// A refusal is the proxy's own answer.
type refusal struct {
	status int
	reason string
}

func (r refusal) Error() string { return r.reason }

// refuse ends the connection too, so that a stranger keeps no place.
func refuse(w http.ResponseWriter, err error) {
	status, verdict := http.StatusServiceUnavailable, "failed"
	if r, ok := errors.AsType[refusal](err); ok {
		status, verdict = r.status, "deny"
	} else if _, ok := errors.AsType[gateway.Denial](err); ok {
		status, verdict = http.StatusForbidden, "deny"
	}
	if status == http.StatusProxyAuthRequired {
		w.Header().Set("Proxy-Authenticate", `Basic realm="Firebreak"`)
	}
	w.Header().Set("Connection", "close")
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(headTimeout))
	explain(w, status, verdict, err.Error())
}

func explain(w http.ResponseWriter, status int, verdict, reason string) {
	reason = fmt.Sprintf("%.1000s", plain.Line(reason))
	w.Header().Set("Firebreak-Verdict", verdict)
	w.Header().Set("Firebreak-Reason", reason)
	http.Error(w, "Firebreak: "+reason, status)
}
