package oci

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// maxSilence is how long a registry may send nothing.
const maxSilence = 2 * time.Minute

// A repository fetches by digest alone, and so never from the addresses that a manifest may list.
type repository struct {
	getManifest, getBlob func(digest string) (io.ReadCloser, error)
}

func (r repository) manifest(d v1.Descriptor) blob { return fetched(r.getManifest, d) }
func (r repository) blob(d v1.Descriptor) blob     { return fetched(r.getBlob, d) }

func fetched(get func(string) (io.ReadCloser, error), d v1.Descriptor) blob {
	return blob{func() (io.ReadCloser, error) { return get(d.Digest.String()) }, d.Digest, d.Size}
}

func openRemote(ctx context.Context, text string, plainHTTP bool) (*Image, error) {
	var options []name.Option
	if plainHTTP {
		options = append(options, name.Insecure)
	}
	ref, err := name.ParseReference(text, options...)
	if err != nil {
		return nil, fmt.Errorf("expected [REGISTRY/]NAME[:TAG][@DIGEST] in lower case, %sPATH or %sPATH", LayoutPrefix, ArchivePrefix)
	}
	puller, err := remote.NewPuller(remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithUserAgent("firebreak"),
		remote.WithTransport(tlsGuard{newTransport(), plainHTTP}))
	if err != nil {
		return nil, err
	}
	get := func(ref name.Reference) (io.ReadCloser, error) {
		found, err := puller.Get(ctx, ref)
		if err != nil {
			return nil, explain(err, ref.Context().RegistryStr())
		}
		return io.NopCloser(bytes.NewReader(found.Manifest)), nil
	}
	top, err := get(ref) // This checks it against a digest in the reference.
	if err != nil {
		return nil, err
	}
	return descend(repository{
		getManifest: func(digest string) (io.ReadCloser, error) { return get(ref.Context().Digest(digest)) },
		getBlob: func(digest string) (io.ReadCloser, error) {
			found, err := puller.Layer(ctx, ref.Context().Digest(digest))
			if err != nil {
				return nil, err
			}
			return found.Compressed()
		},
	}, blob{open: func() (io.ReadCloser, error) { return top, nil }})
}

// explain adds what to do next.
func explain(err error, registry string) error {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		switch refusal.StatusCode {
		case http.StatusUnauthorized, http.StatusForbidden:
			return fmt.Errorf("%s has no such image, or wants credentials that Docker's config.json and its helpers do not give: %w", registry, err)
		case http.StatusNotFound:
			return fmt.Errorf("%s has no such image: %w", registry, err)
		}
	}
	switch {
	case errors.Is(err, http.ErrSchemeMismatch), strings.Contains(err.Error(), "does not look like a TLS handshake"):
		return fmt.Errorf("%w; `template build --plain-http` does without TLS", err)
	case strings.Contains(err.Error(), "unknown authority"):
		return fmt.Errorf("%w; SSL_CERT_FILE names the CAs to trust", err)
	}
	return err
}

// A tlsGuard sees every request, redirects and those for tokens too. The library alone would fall
// back to plain HTTP for any private address, and send the credentials that way.
type tlsGuard struct {
	next      http.RoundTripper
	plainHTTP bool
}

func (g tlsGuard) RoundTrip(req *http.Request) (*http.Response, error) {
	host := req.URL.Hostname()
	addr, _ := netip.ParseAddr(host)
	if req.URL.Scheme != "https" && !g.plainHTTP && host != "localhost" && !addr.IsLoopback() {
		return nil, fmt.Errorf("refusing plain HTTP to %s; `template build --plain-http` allows it", req.URL.Host)
	}
	return g.next.RoundTrip(req)
}

func newTransport() *http.Transport {
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, TLSHandshakeTimeout: 30 * time.Second, IdleConnTimeout: 30 * time.Second,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := (&net.Dialer{Timeout: 30 * time.Second}).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return impatientConn{conn}, nil
		},
	}
}

// An impatientConn ends a download that has stalled, however long one that moves may take.
type impatientConn struct{ net.Conn }

func (c impatientConn) Read(p []byte) (int, error) {
	_ = c.SetReadDeadline(time.Now().Add(maxSilence))
	return c.Conn.Read(p)
}
