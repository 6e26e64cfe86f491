package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/thread"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	serverAddr = "198.51.100.2"
	directAddr = "198.51.100.130"
	courseFile = engagementFile + "\nchannels: {target: {mutating: auto}}"
)

// A course is a server and two routes to it. Each measure of the proxy has one of its own, so that it
// inherits no memory, closed sockets or unread evidence from another.
type course struct {
	dir     string
	lab     *lab.Lab
	dev     *lab.Dev
	client  *firebreak.Client
	server  *lab.Node
	standIn *lab.StandIn
	// proxied starts in a namespace that stands in for a guest, so that emulation hides nothing.
	proxied, direct route
}

// A route is a place to call the server from.
type route struct {
	// do runs a function there.
	do    func(func() error) error
	roots *x509.CertPool
}

// dial connects to the server for at most ten minutes.
func (from route) dial(ctx context.Context, scheme string) (conn net.Conn, err error) {
	err = from.do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", serverAddr+map[string]string{"http": ":80", "https": ":443", "tcp": fmt.Sprint(":", streamPort)}[scheme])
		return err
	})
	if err != nil {
		return nil, err
	}
	if scheme == "https" {
		conn = tls.Client(conn, &tls.Config{RootCAs: from.roots, ServerName: serverAddr})
	}
	return conn, conn.SetDeadline(time.Now().Add(10 * time.Minute))
}

// onCourse makes a measure of the rig from one that needs a course.
func onCourse(measure func(context.Context, *rig, *course) (figure, error), devFlags ...string) func(*rig, context.Context) (figure, error) {
	return func(r *rig, ctx context.Context) (_ figure, err error) {
		c := &course{}
		if c.dir, err = os.MkdirTemp(r.dir, "course-"); err != nil {
			return figure{}, err
		}
		defer os.RemoveAll(c.dir)
		if c.lab, err = lab.New(); err != nil {
			return figure{}, err
		}
		defer c.lab.Close()
		c.lab.DevFlags = devFlags
		if c.dev, err = c.lab.StartDev(ctx, r.prefix.Program(), c.dir, r.driver, profiling(r.profiles)...); err != nil {
			return figure{}, err
		}
		defer func() {
			if err = errors.Join(err, c.dev.Stop(), keepProfiles(c.dev, r.profiles)); err != nil {
				log.Print(c.dev.Log())
			}
		}()
		if c.client, err = c.dev.Client(); err != nil {
			return figure{}, err
		}
		defer c.client.Close()
		if c.standIn, err = c.layOut(ctx); err != nil {
			return figure{}, err
		}
		defer c.standIn.Close()
		taken, err := measure(ctx, r, c)
		return taken, errors.Join(err, c.checkEvidence(ctx))
	}
}

// checkEvidence fails if any was lost, so that this cannot pass for speed.
func (c *course) checkEvidence(ctx context.Context) error {
	for gap, err := range c.client.QueryEvents(ctx, &firebreakv1.QueryEventsRequest{Engagement: engagement, Kinds: []string{"gap"}}) {
		return cmp.Or(err, fmt.Errorf("the evidence has a gap: %s", gap.GetReason()))
	}
	return nil
}

func (c *course) layOut(ctx context.Context) (_ *lab.StandIn, err error) {
	if c.server, err = c.lab.AddNode(serverAddr); err != nil {
		return nil, err
	}
	// Not the proxy's own host, whose ports it would use up.
	direct, err := c.lab.AddNode(directAddr)
	if err != nil {
		return nil, err
	}
	if _, err := c.client.CreateEngagement(ctx, "bench", courseFile); err != nil {
		return nil, err
	}
	sandbox, err := c.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement, Ttl: durationpb.New(time.Hour)})
	if err != nil {
		return nil, err
	}
	standIn, err := c.dev.StandIn(ctx, c.client, sandbox)
	if err != nil {
		return nil, err
	}
	c.proxied, c.direct = route{standIn.Do, standIn.Roots}, route{direct.Do, c.lab.CA.Pool()}
	// Neither client may be held up by its own closed sockets. The proxy's host is left as it is.
	for _, from := range []route{c.proxied, c.direct} {
		if err := from.do(func() error { return thread.Sysctl("net/ipv4/tcp_max_tw_buckets", "0") }); err != nil {
			standIn.Close()
			return nil, err
		}
	}
	return standIn, nil
}

// compare takes a sample by each route in turn. The evidence of one is stored before the next starts,
// or that work would slow the baseline.
func (c *course) compare(ctx context.Context, rounds int, take func(route) (float64, error)) (figure, error) {
	var lag time.Duration
	taken, err := compare(rounds, func() (float64, error) {
		reading, err := take(c.proxied)
		if err != nil {
			return 0, err
		}
		ended := time.Now()
		err = c.awaitEvidence(ctx)
		lag = max(lag, time.Since(ended))
		return reading, err
	}, func() (float64, error) { return take(c.direct) })
	log.Printf("  the evidence was stored at most %.2f s after each sample", lag.Seconds())
	return taken, err
}

// awaitEvidence returns once the log has stopped growing. Each call waits a while for the hosts' spools.
func (c *course) awaitEvidence(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for last := ""; ; {
		head, err := c.client.Evidence.GetCheckpoint(ctx, &firebreakv1.GetCheckpointRequest{Engagement: engagement})
		if err != nil || head.GetCheckpoint() == last {
			return err
		}
		last = head.GetCheckpoint()
	}
}

const nginxConfig = `daemon off; master_process off; pid nginx.pid; error_log stderr;
events { worker_connections 1000; }
http {
  access_log off; keepalive_requests 1000000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {
    listen 80 backlog=4096; listen 443 ssl; ssl_protocols TLSv1.3; ssl_certificate server.pem; ssl_certificate_key server.pem;
    location / { return 200 "hello\n"; }
  }
}`

// startNginx serves a short answer. A slower server would flatter the proxy.
func (c *course) startNginx(ctx context.Context, r *rig) (stop func(), err error) {
	program, err := exec.LookPath("nginx")
	if err != nil {
		program = filepath.Join(string(r.prefix), "build", "host", "nginx")
	}
	dir := filepath.Join(c.dir, "nginx")
	certificate, key := lab.PEM(c.lab.CA.Good(serverAddr))
	err = errors.Join(os.Mkdir(dir, 0o700),
		os.WriteFile(filepath.Join(dir, "server.pem"), slices.Concat(certificate, key), 0o600),
		os.WriteFile(filepath.Join(dir, "nginx.conf"), []byte(nginxConfig), 0o600))
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program, "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	cmd.Stderr = os.Stderr
	if err := c.server.Do(cmd.Start); err != nil {
		return nil, err
	}
	stop = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	for range 500 {
		if _, err = os.Stat(filepath.Join(dir, "nginx.pid")); err == nil { // It writes that once it listens.
			return stop, nil
		}
		time.Sleep(20 * time.Millisecond)
	}
	stop()
	return nil, fmt.Errorf("nginx did not start: %w", err)
}

// proxyPID finds the proxy among dev's children.
func (c *course) proxyPID() (int, error) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", c.dev.PID()))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for pid := range strings.FieldsSeq(string(children)) {
			if argv, _ := os.ReadFile("/proc/" + pid + "/cmdline"); strings.Contains(string(argv), "\x00serve\x00proxy\x00") {
				return strconv.Atoi(pid)
			}
		}
	}
	return 0, errors.New("dev has no proxy")
}
