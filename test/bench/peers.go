package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

const peerAddr, peersClientAddr = "198.51.100.131", "198.51.100.132"

// errAbsent leaves a measure out of the results.
var errAbsent = errors.New("it is not on the PATH")

// A peer is another proxy that intercepts HTTPS. It has its own defaults, and logs as it does by those.
type peer struct {
	program string
	// prepare returns the arguments with which it listens on port 443.
	prepare func(ctx context.Context, dir, labCA string) ([]string, error)
}

var mitmproxy = peer{"mitmdump", func(_ context.Context, dir, labCA string) ([]string, error) {
	return []string{"--mode", "reverse:https://" + serverAddr, "--listen-port", "443", "--set", "confdir=" + dir, "--set", "ssl_verify_upstream_trusted_ca=" + labCA}, nil
}}

var ironProxy = peer{"iron-proxy", func(ctx context.Context, dir, _ string) ([]string, error) {
	if output, err := exec.CommandContext(ctx, "iron-proxy", "generate-ca", "-outdir", dir).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("making its CA: %w: %s", err, output)
	}
	config := fmt.Sprintf(`{dns: {enabled: false}, proxy: {https_listen: ":443"}, tls: {ca_cert: %s/ca.crt, ca_key: %[1]s/ca.key},
		transforms: [{name: allowlist, config: {cidrs: [%s/32]}}]}`, dir, serverAddr)
	return []string{"-config", dir + "/config.yaml"}, os.WriteFile(dir+"/config.yaml", []byte(config), 0o600)
}}

// besidePeer is the rate of requests in TLS, with that through a peer as its baseline.
func besidePeer(p peer) func(*rig, context.Context) (figure, error) {
	return func(r *rig, ctx context.Context) (figure, error) {
		if _, err := exec.LookPath(p.program); err != nil {
			return figure{}, fmt.Errorf("%s: %w", p.program, errAbsent)
		}
		return onCourse(func(ctx context.Context, r *rig, c *course) (figure, error) {
			stopNginx, err := c.startNginx(ctx, r)
			if err != nil {
				return figure{}, err
			}
			defer stopNginx()
			stop, err := c.startPeer(ctx, p)
			if err != nil {
				return figure{}, err
			}
			defer stop()
			return c.compare(ctx, r.fewRounds(), func(from route) (float64, error) { return wrk("https", requestsSample)(ctx, from) })
		})(r, ctx)
	}
}

// startPeer makes the way through it the course's other route.
func (c *course) startPeer(ctx context.Context, p peer) (stop func(), err error) {
	dir := filepath.Join(c.dir, "peer")
	host, hostErr := c.lab.AddNode(peerAddr)
	client, clientErr := c.lab.AddNode(peersClientAddr)
	labCA, caErr := c.lab.CA.WriteFile(c.dir)
	if err := errors.Join(hostErr, clientErr, caErr, os.Mkdir(dir, 0o700)); err != nil {
		return nil, err
	}
	args, err := p.prepare(ctx, dir, labCA)
	output, outputErr := os.Create(dir + "/log")
	if err = errors.Join(err, outputErr, client.Divert(serverAddr, peerAddr)); err != nil {
		return nil, err
	}
	defer output.Close()
	cmd := exec.CommandContext(ctx, p.program, args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "SSL_CERT_FILE=" + labCA}, output, output
	if err := host.Do(cmd.Start); err != nil {
		return nil, err
	}
	stop = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	c.direct = route{do: client.Do}
	for range 300 {
		if conn, err := client.Dial(ctx, serverAddr+":443"); err == nil {
			return stop, conn.Close()
		}
		wait.Sleep(ctx, 100*time.Millisecond)
	}
	stop()
	said, _ := os.ReadFile(output.Name())
	return nil, fmt.Errorf("%s did not start: %s", p.program, said)
}
