package mcpserver

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/net/netutil"
)

const (
	// Path is where the tools are served.
	Path = "/mcp"

	minSecretBytes = 16
	maxConnections = 256
	// maxRequests is above maxCalls, so that a model is told of that limit in a tool's result.
	maxRequests    = 96
	maxHeaderBytes = 32 << 10
)

// A Gate says who may send requests by HTTP.
type Gate struct {
	// Secret is the bearer token of every request.
	Secret string
	// Hosts are the names that a request may be for, besides localhost and any address.
	Hosts []string
}

// Check refuses a secret that could be guessed, or could not be sent.
func (g Gate) Check() error {
	if len(g.Secret) < minSecretBytes || strings.ContainsFunc(g.Secret, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return fmt.Errorf("the secret must be at least %d printable ASCII characters, with no space", minSecretBytes)
	}
	return nil
}

// refusal returns a status and its reason, or 0.
func (g Gate) refusal(r *http.Request) (int, string) {
	// A page that rebinds its own name to our address still sends that name.
	host := (&url.URL{Host: r.Host}).Hostname()
	isHost := func(name string) bool { return strings.EqualFold(name, host) }
	if _, err := netip.ParseAddr(host); err != nil && !isHost("localhost") && !slices.ContainsFunc(g.Hosts, isHost) {
		return http.StatusForbidden, "that Host is not this server's; use its address, or start it with --allow-host"
	}
	// We serve no page, so every origin is another's.
	if len(r.Header.Values("Origin")) > 0 {
		return http.StatusForbidden, "requests from web pages are refused; send no Origin"
	}
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	got, want := sha256.Sum256([]byte(secret)), sha256.Sum256([]byte(g.Secret))
	if !strings.EqualFold(scheme, "bearer") || subtle.ConstantTimeCompare(got[:], want[:]) != 1 {
		return http.StatusUnauthorized, "send this server's secret, as Authorization: Bearer SECRET"
	}
	if r.URL.Path != Path {
		return http.StatusNotFound, "the tools are at " + Path
	}
	return 0, ""
}

func (s *Server) handler(gate Gate) http.Handler {
	// With no session that outlives its request, the bound on requests is the bound on sessions.
	protocol := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return s.protocol }, &mcp.StreamableHTTPOptions{
		Stateless: true, JSONResponse: true, MaxRequestBodyBytes: maxMessageBytes, PropagateRequestCancellation: true,
		DisableLocalhostProtection: true, // The gate does that on every address, and knows the names that are allowed.
	})
	slots := make(chan struct{}, maxRequests)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		code, reason := gate.refusal(r)
		if code == 0 {
			select {
			case slots <- struct{}{}:
				defer func() { <-slots }()
				protocol.ServeHTTP(w, r)
				return
			default:
				w.Header().Set("Retry-After", "1")
				code, reason = http.StatusServiceUnavailable, fmt.Sprintf("%d requests are open already; try again", maxRequests)
			}
		}
		if code == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		w.Header().Set("Connection", "close") // A stranger keeps none of the connections.
		http.Error(w, reason, code)
	})
}

// Serve answers by streamable HTTP until ctx ends, and closes the listener.
func (s *Server) Serve(ctx context.Context, listener net.Listener, gate Gate) error {
	defer listener.Close()
	if err := gate.Check(); err != nil {
		return err
	}
	server := &http.Server{
		Handler: s.handler(gate), MaxHeaderBytes: maxHeaderBytes,
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: time.Minute, WriteTimeout: callTimeout + 2*time.Minute, IdleTimeout: time.Minute,
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(netutil.LimitListener(listener, maxConnections)); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
