package service

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/net/netutil"

	"github.com/firebreak-dev/firebreak/internal/metrics"
)

const (
	maxProbeConnections = 256
	maxProbeHeaderBytes = 16 << 10
	probeTimeout        = 15 * time.Second
)

// serveProbes answers Prometheus and a supervisor until stop is called. listener may be nil.
func (e Env) serveProbes(listener net.Listener) (stop func()) {
	if listener == nil {
		return func() {}
	}
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", metrics.Handler(e.Credentials.Identity.Role))
	routes.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "live") })
	routes.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		ready, text := e.health.report()
		if !ready {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprint(w, text)
	})
	server := &http.Server{
		Handler: routes, ReadTimeout: probeTimeout, WriteTimeout: probeTimeout, MaxHeaderBytes: maxProbeHeaderBytes,
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	slog.Info("serving metrics and probes", "address", listener.Addr().String())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(netutil.LimitListener(listener, maxProbeConnections)); !errors.Is(err, http.ErrServerClosed) {
			slog.Error("no longer serving metrics and probes", "error", err)
		}
	}()
	return func() {
		server.Close()
		<-done
	}
}
