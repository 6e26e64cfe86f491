package deploy

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/server/v3/embed"

	"github.com/firebreak-dev/firebreak/internal/install/installtest"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// startAPIServer runs Kubernetes's own, on loopback and with no node. It returns Helm's environment for it.
// The namespace "firebreak" warns of every pod that the restricted standard would refuse.
func startAPIServer(t *testing.T) []string {
	dir, token := t.TempDir(), rand.Text()
	config := embed.NewConfig()
	config.Dir, config.LogLevel, config.UnsafeNoFsync, config.EnableGRPCGateway = dir+"/etcd", "panic", true, false
	config.ListenClientUrls, config.ListenPeerUrls = []url.URL{{Scheme: "http", Host: "127.0.0.1:0"}}, nil
	etcd, err := embed.StartEtcd(config)
	check(t, err)
	t.Cleanup(etcd.Close)

	authority, err := pki.OpenAuthority(dir + "/" + pki.AuthorityFile)
	check(t, err)
	check(t, authority.Issue(dir, pki.Identity{Role: pki.Scheduler, Instance: "kubernetes"}, "127.0.0.1"))
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	check(t, err)
	free.Close()
	address, key := free.Addr().String(), dir+"/"+pki.IdentityFile
	start(t, "the API server", exec.CommandContext(t.Context(), installtest.Tool(t, "kube-apiserver/bin/kube-apiserver"),
		"--etcd-servers=http://"+etcd.Clients[0].Addr().String(), "--bind-address=127.0.0.1", "--secure-port="+strings.Split(address, ":")[1],
		"--advertise-address=192.0.2.10", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=198.51.100.0/24", "--allow-privileged",
		"--tls-cert-file="+key, "--tls-private-key-file="+key, "--token-auth-file="+write(t, dir+"/tokens", token+",admin,1,system:masters\n"),
		"--service-account-issuer=test", "--service-account-key-file="+key, "--service-account-signing-key-file="+key), nil)

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority.PEM())
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	call := func(method, path, body string) error {
		req, err := http.NewRequestWithContext(t.Context(), method, "https://"+address+path, strings.NewReader(body))
		check(t, err)
		req.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"application/json"}}
		reply, err := transport.RoundTrip(req)
		if err != nil {
			return err
		}
		if reply.Body.Close(); reply.StatusCode >= http.StatusMultipleChoices {
			return errors.New(path + ": " + reply.Status)
		}
		return nil
	}
	testenv.Eventually(t, func() error { return call(http.MethodGet, "/readyz", "") })
	check(t, call(http.MethodPost, "/api/v1/namespaces", `{"metadata": {"name": "firebreak", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}}`))
	return []string{"HELM_KUBEAPISERVER=https://" + address, "HELM_KUBETOKEN=" + token, "HELM_KUBECAFILE=" + dir + "/" + pki.CAFile, "HELM_NAMESPACE=firebreak"}
}

// A process runs until it is stopped, or the test ends.
type process struct {
	log  string
	cmd  *exec.Cmd
	done chan struct{}
}

// start runs a command, in a network namespace if it is given the way into one.
func start(t *testing.T, name string, cmd *exec.Cmd, in func(func() error) error) *process {
	t.Helper()
	log, err := os.Create(t.TempDir() + "/log")
	check(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if in == nil {
		check(t, cmd.Start())
	} else {
		check(t, in(cmd.Start))
	}
	p := &process{log: log.Name(), cmd: cmd, done: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Its log says why.
		close(p.done)
	}()
	t.Cleanup(func() {
		if p.stop(os.Kill); t.Failed() {
			text := p.output()
			t.Logf("the log of %s:\n%s", name, text[max(0, len(text)-3000):])
		}
	})
	return p
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

func (p *process) stop(signal os.Signal) {
	_ = p.cmd.Process.Signal(signal)
	<-p.done
}

func (p *process) hasEnded() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// says waits until it has printed something.
func (p *process) says(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if ended := p.hasEnded(); strings.Contains(p.output(), text) {
			return nil
		} else if ended {
			t.Fatalf("it ended without saying %q", text)
		}
		return fmt.Errorf("it has not said %q", text)
	})
}

func TestKubernetesAcceptsTheChart(t *testing.T) {
	env := startAPIServer(t)
	apply := func(release string, values []string, more ...string) (string, error) {
		return helm(t, env, slices.Concat([]string{"upgrade", "--install", release, chart}, values, more)...)
	}
	for i, c := range []struct {
		release  string
		values   []string
		warnings int
	}{
		{"one", least, 1}, {"one", slices.Concat(most, []string{"--set", "etcd.replicas=3,etcd.volume.storageClassName="}), 1},
		{"two", slices.Concat(most, []string{"--set", "hosts.enabled=false"}), 0}, {"three", external, 0},
	} {
		output, err := apply(c.release, c.values)
		if err != nil {
			t.Fatalf("%d: %v: %s", i, err, output)
		}
		// The hosts' pod is the only one that is not restricted.
		if strings.Count(output, "Warning") != c.warnings || strings.Count(output, "hostNetwork=true") != c.warnings {
			t.Errorf("%d: wanted %d warnings: %s", i, c.warnings, output)
		}
	}
	output, _ := apply("one", least, "--set", "etcd.replicas=5")
	contains(t, output, "etcd.replicas cannot be changed from 3")
	// So it does read every field.
	output, _ = apply("four", least, "--set", "proxy.resources.misspelt=1")
	contains(t, output, "resources.misspelt")
}
