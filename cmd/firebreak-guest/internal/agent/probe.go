package agent

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strconv"
	"strings"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

func (s *server) Probe(ctx context.Context, req *guestv1.ProbeRequest) (*guestv1.ProbeResponse, error) {
	if err := probe(ctx, req); err != nil {
		return &guestv1.ProbeResponse{Failure: strings.ToValidUTF8(fmt.Sprintf("%.500s", err), "?")}, nil
	}
	return &guestv1.ProbeResponse{}, nil
}

// probe does without net/http's client, which would add to every guest's memory.
func probe(ctx context.Context, req *guestv1.ProbeRequest) error {
	target, err := url.Parse(req.GetUrl())
	if err != nil {
		return err
	}
	host, port := guestnet.Guest4.Addr().String(), strconv.Itoa(int(req.GetTcpPort()))
	if req.GetUrl() != "" {
		usual, known := map[string]string{"http": "80", "https": "443"}[target.Scheme]
		if port = cmp.Or(target.Port(), usual); !known {
			return errors.New("the URL must start with http:// or https://")
		}
		if target.Hostname() == "localhost" || target.Hostname() == "127.0.0.1" {
			host = "127.0.0.1"
		}
	}
	conn, err := (&net.Dialer{}).DialContext(ctx, "tcp4", net.JoinHostPort(host, port))
	if err != nil {
		return err
	}
	defer conn.Close()
	if req.GetUrl() == "" {
		return nil
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	var stream io.ReadWriter = conn
	if target.Scheme == "https" {
		stream = tls.Client(conn, &tls.Config{ServerName: target.Hostname(), InsecureSkipVerify: true})
	}
	if _, err := fmt.Fprintf(stream, "GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: firebreak-probe\r\nConnection: close\r\n\r\n", target.RequestURI(), target.Host); err != nil {
		return err
	}
	line, err := bufio.NewReader(stream).ReadSlice('\n')
	var major, minor, code int
	if _, unread := fmt.Sscanf(string(line), "HTTP/%d.%d %d", &major, &minor, &code); unread != nil {
		return fmt.Errorf("the answer is not HTTP: %w", cmp.Or(err, unread))
	}
	if code >= 400 {
		return fmt.Errorf("the answer was %d", code)
	}
	return nil
}
