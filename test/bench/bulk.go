package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"time"

	"github.com/firebreak-dev/firebreak/internal/lab"
)

const (
	bulkBytes = 1 << 30
	// streamPort speaks neither TLS nor HTTP.
	streamPort = 9000
	// The proxy's memory over the large body is compared with that over the small one.
	largeBody, smallBody = 4 << 30, 64 << 20
)

// block is what bodies are made of. It does not compress.
var block = func() []byte {
	data := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}()

// A direction moves a body of whole blocks, and checks that all of it arrived.
type direction func(ctx context.Context, from route, scheme string, size int64) error

func (c *course) serveBodies() error {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut {
			size, _ := discard(r.Body)
			fmt.Fprint(w, size)
			return
		}
		size, _ := strconv.ParseInt(r.URL.RawQuery, 10, 64)
		w.Header().Set("Content-Length", fmt.Sprint(size))
		w.Header().Set("Content-Type", "application/octet-stream")
		_ = writeBlocks(w, size)
	})
	_, errPlain := c.server.ServeWeb(80, nil, handler)
	_, errTLS := c.server.ServeWeb(443, lab.TLS(c.lab.CA.Good(serverAddr)), handler)
	return errors.Join(errPlain, errTLS, c.server.ServeTCP(streamPort, serveStream))
}

// serveStream is told how much to send, sends it, and then says how much it has been sent.
func serveStream(conn *net.TCPConn) {
	var size int64
	if binary.Read(conn, binary.BigEndian, &size) != nil || writeBlocks(conn, size) != nil {
		return
	}
	size, _ = discard(conn)
	_ = binary.Write(conn, binary.BigEndian, size)
}

func writeBlocks(to io.Writer, size int64) (err error) {
	for ; size > 0 && err == nil; size -= int64(len(block)) {
		_, err = to.Write(block)
	}
	return err
}

func sendStream(ctx context.Context, from route, _ string, size int64) error {
	return stream(ctx, from, size, 0)
}

func receiveStream(ctx context.Context, from route, _ string, size int64) error {
	return stream(ctx, from, 0, size)
}

func stream(ctx context.Context, from route, up, down int64) error {
	conn, err := from.dial(ctx, "tcp")
	if err != nil {
		return err
	}
	defer conn.Close()
	var sent int64
	err = errors.Join(binary.Write(conn, binary.BigEndian, down), writeBlocks(conn, up))
	got, readErr := discard(io.LimitReader(conn, down))
	err = errors.Join(err, readErr, conn.(*net.TCPConn).CloseWrite(), binary.Read(conn, binary.BigEndian, &sent)) //nolint:forcetypeassert // It is not in TLS.
	if sent != up || got != down {
		return errors.Join(err, fmt.Errorf("%d of %d bytes went up, and %d of %d came down", sent, up, got, down))
	}
	return err
}

// discard reads in larger pieces than io.Discard, which would slow the baseline.
func discard(r io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{io.Discard}, r, make([]byte, 256<<10))
}

func download(ctx context.Context, from route, scheme string, size int64) error {
	conn, err := from.dial(ctx, scheme)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := fmt.Fprintf(conn, "GET /?%d HTTP/1.1\r\nHost: %s\r\n\r\n", size, serverAddr); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if got, err := discard(response.Body); got != size {
		return errors.Join(err, fmt.Errorf("%s: %d of %d bytes came", response.Status, got, size))
	}
	return nil
}

// upload writes its own request, since net/http would send the body in small pieces.
func upload(ctx context.Context, from route, scheme string, size int64) error {
	conn, err := from.dial(ctx, scheme)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "PUT / HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n\r\n", serverAddr, size)
	if err = errors.Join(err, writeBlocks(conn, size)); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if got, err := io.ReadAll(response.Body); string(got) != fmt.Sprint(size) {
		return errors.Join(err, fmt.Errorf("%s: of %d bytes, the server says %q", response.Status, size, got))
	}
	return nil
}

// throughput is that of one body on one connection, in Mbit/s.
func throughput(move direction, scheme string) func(*rig, context.Context) (figure, error) {
	return onCourse(func(ctx context.Context, r *rig, c *course) (figure, error) {
		if err := c.serveBodies(); err != nil {
			return figure{}, err
		}
		return c.compare(ctx, r.fewRounds(), func(from route) (float64, error) {
			began := time.Now()
			err := move(ctx, from, scheme, bulkBytes)
			return bulkBytes * 8 / 1e6 / time.Since(began).Seconds(), err
		})
	})
}

// bodyMemory is the most that the proxy has while a body goes up and then down, in TLS.
func bodyMemory(ctx context.Context, _ *rig, c *course) (figure, error) {
	pid, err := c.proxyPID()
	if err = errors.Join(err, c.serveBodies()); err != nil {
		return figure{}, err
	}
	peak := func(size int64) (float64, error) {
		return peakMemory(pid, func() error {
			return errors.Join(upload(ctx, c.proxied, "https", size), download(ctx, c.proxied, "https", size))
		})
	}
	baseline, errSmall := peak(smallBody)
	value, errLarge := peak(largeBody)
	return once(value, baseline), errors.Join(errSmall, errLarge)
}

// peakMemory is the most that a process has while some work is done.
func peakMemory(pid int, work func() error) (most float64, err error) {
	done := make(chan error, 1)
	go func() { done <- work() }()
	for {
		now, err := privateMemory(pid)
		if most = max(most, now); err != nil {
			return 0, err
		}
		select {
		case err := <-done:
			return most, err
		case <-time.After(10 * time.Millisecond):
		}
	}
}

var rssAnon = regexp.MustCompile(`RssAnon:\s*(\d+) kB`)

// privateMemory is in MiB, and leaves out the program's own file.
func privateMemory(pid int) (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	match := rssAnon.FindSubmatch(status)
	if match == nil {
		return 0, errors.Join(err, errors.New("the service has ended"))
	}
	kibibytes, err := strconv.ParseFloat(string(match[1]), 64)
	return kibibytes / 1024, err
}
