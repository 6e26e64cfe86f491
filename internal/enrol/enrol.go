// Package enrol gives a cluster's members their first certificates: the control plane's offline, and
// a host's in return for a one-time token.
package enrol

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/token"
)

const joinTimeout = 30 * time.Second

// Init makes a new cluster's CA, sealing key and first platform token in dir.
func Init(dir string) error {
	path := filepath.Join(dir, pki.AuthorityFile)
	if _, err := os.Stat(path); err == nil {
		return fmt.Errorf("%s holds a cluster's CA already", dir)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := disk.WriteFile(filepath.Join(dir, token.BootstrapFile), []byte(token.New(token.DefaultTenant).Reveal()+"\n")); err != nil {
		return err
	}
	if err := seal.Ensure(dir); err != nil {
		return err
	}
	ca, err := pki.OpenAuthority(path)
	if err != nil {
		return err
	}
	return disk.WriteFile(filepath.Join(dir, pki.CAFile), ca.PEM())
}

// Issue puts a certificate from the CA that Init made in a service's directory. A scheduler also
// gets the CA's key, to sign others with, the sealing key and the first token.
func Issue(from, dir string, id pki.Identity, hosts []string) error {
	switch {
	case id.Role != pki.Etcd && id.Role != pki.Monitor && id.Role != pki.Scheduler && id.Role != pki.Listener:
		return fmt.Errorf("%q is not etcd, monitor, listener or scheduler; a host gets its certificates with `firebreak node join`", id.Role)
	case !ids.IsName(id.Instance):
		return fmt.Errorf("the name %q must be 1 to 63 lower-case letters, digits and inner hyphens", id.Instance)
	case id.Role != pki.Monitor && id.Role != pki.Listener && len(hosts) == 0:
		return fmt.Errorf("the %s needs --host, with the name or address by which it is reached", id.Role)
	}
	ca, err := pki.LoadAuthority(filepath.Join(from, pki.AuthorityFile))
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err == nil {
		err = ca.Issue(dir, id, hosts...)
	}
	// During a rotation the mesh has two.
	if roots, _ := pki.ReadRoots(from); err == nil && len(roots) > 1 {
		err = pki.WriteRoots(dir, roots...)
	}
	if err != nil || id.Role != pki.Scheduler {
		return err
	}
	if err := seal.Inherit(from); err != nil {
		return err
	}
	for _, name := range []string{pki.AuthorityFile, seal.KeyFile, token.BootstrapFile} {
		text, err := os.ReadFile(filepath.Join(from, name))
		if err == nil {
			err = disk.WriteFile(filepath.Join(dir, name), text)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Join spends a token on certificates for a host's nodeagent and proxy, and returns the host's name.
// The token is shown only to a scheduler of the CA that it names.
func Join(ctx context.Context, secret string, schedulers []string, nodeagentDir, proxyDir string) (string, error) {
	bearer, fingerprint, _ := strings.Cut(secret, ".")
	if _, ok := token.Parse(bearer); !ok || len(fingerprint) != 2*sha256.Size {
		return "", errors.New("that is not a join token; get one with `firebreak node token NAME`")
	}
	if len(schedulers) == 0 {
		return "", errors.New("the nodeagent's configuration lists no schedulers")
	}
	if filepath.Clean(nodeagentDir) == filepath.Clean(proxyDir) {
		return "", errors.New("the nodeagent and the proxy each need a dir of their own")
	}
	// Before the token is spent.
	nodeagentKey, nodeagentRequest, nodeagentErr := pki.NewRequest()
	proxyKey, proxyRequest, proxyErr := pki.NewRequest()
	if err := errors.Join(nodeagentErr, proxyErr, os.MkdirAll(nodeagentDir, 0o700), os.MkdirAll(proxyDir, 0o700),
		unix.Access(nodeagentDir, unix.W_OK), unix.Access(proxyDir, unix.W_OK)); err != nil {
		return "", fmt.Errorf("preparing %s and %s: %w", nodeagentDir, proxyDir, err)
	}

	var root atomic.Pointer[[]byte]
	secure := credentials.NewTLS(pki.Pinned(fingerprint, func(der []byte) { root.Store(&der) }))
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+bearer)
	var reply *firebreakv1.JoinNodeResponse
	var err error
	for _, address := range schedulers {
		reply, err = ask(ctx, address, secure, &firebreakv1.JoinNodeRequest{NodeagentRequest: nodeagentRequest, ProxyRequest: proxyRequest})
		if status.Code(err) != codes.Unavailable {
			break
		}
	}
	if err != nil {
		return "", fmt.Errorf("joining: %w", err)
	}
	roots := reply.GetRoots()
	if len(roots) == 0 { // From a scheduler of an earlier version.
		roots = [][]byte{*root.Load()}
	}
	return reply.GetName(), errors.Join(
		pki.Save(nodeagentDir, nodeagentKey, reply.GetNodeagentCertificate()), pki.WriteRoots(nodeagentDir, roots...),
		pki.Save(proxyDir, proxyKey, reply.GetProxyCertificate()), pki.WriteRoots(proxyDir, roots...),
	)
}

func ask(ctx context.Context, address string, secure credentials.TransportCredentials, req *firebreakv1.JoinNodeRequest) (*firebreakv1.JoinNodeResponse, error) {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(secure), grpc.WithNoProxy())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	return firebreakv1.NewClusterServiceClient(conn).JoinNode(ctx, req)
}

// Administer calls do with credentials that etcd takes for its administrator's, from the CA that Init made.
func Administer(from string, do func(*pki.Credentials) error) error {
	dir, err := os.MkdirTemp(from, ".admin-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := Issue(from, dir, pki.Identity{Role: pki.Etcd, Instance: "admin"}, []string{pki.Etcd.ServerName()}); err != nil {
		return err
	}
	creds, err := pki.Load(dir)
	if err != nil {
		return err
	}
	return do(creds)
}
