package rpc

import (
	"crypto/tls"
	"net"
	"net/http"

	"google.golang.org/grpc/credentials"
)

// besideHTTP lets a server's address take HTTP/1.1 too. A gRPC client offers HTTP/2 alone, and every other
// kind offers HTTP/1.1 or nothing.
type besideHTTP struct {
	credentials.TransportCredentials
	config *tls.Config
	// serve returns once it has closed the connection.
	serve func(net.Conn)
}

func withHTTP(config *tls.Config, serve func(net.Conn)) credentials.TransportCredentials {
	config.NextProtos = []string{"http/1.1", "h2"}
	return besideHTTP{credentials.NewTLS(config), config, serve}
}

func (b besideHTTP) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn := tls.Server(raw, b.config)
	if err := conn.Handshake(); err != nil {
		return nil, nil, err
	}
	state := conn.ConnectionState()
	if state.NegotiatedProtocol != "h2" {
		b.serve(conn)
		return nil, nil, credentials.ErrConnDispatched
	}
	return conn, credentials.TLSInfo{State: state, CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}}, nil
}

func (b besideHTTP) Clone() credentials.TransportCredentials { return b }

// HTTPError gives the error of a request that came by HTTP the status that a call's would have.
func HTTPError(r *http.Request, err error) error { return toStatus(r.Context(), r.URL.Path, err) }
