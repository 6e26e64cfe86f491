package storetest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const bucket, credentialsFile, identitiesFile = "firebreak", "credentials.yaml", "identities.json"

// S3 is a running server, with the bucket "firebreak".
type S3 struct {
	server
	program string
	// ports has S3's, the filer's, and those of the parts behind them.
	ports []string
}

// StartS3 returns once it stores blobs.
func StartS3(ctx context.Context, site Site) (_ *S3, err error) {
	s := &S3{}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	if s.program, err = exec.LookPath(filepath.Join(installed(), "seaweedfs", "bin", "weed")); err != nil {
		if s.program, err = exec.LookPath("weed"); err != nil {
			return nil, errors.New("SeaweedFS is not installed; put micromamba on the PATH and run scripts/install-test-programs.sh, or put weed on the PATH")
		}
	}
	if s.server, err = newServer(site, "s3"); err != nil {
		return nil, err
	}
	id, secret := rand.Text(), rand.Text()
	s.ports, err = site.freePorts(8)
	err = errors.Join(err, os.Mkdir(s.path("data"), 0o700), s.write(credentialsFile, fmt.Appendf(nil, "access_key_id: %q\nsecret_access_key: %q\n", id, secret)),
		s.write(identitiesFile, fmt.Appendf(nil, `{"identities": [{"name": "firebreak", "credentials": [{"accessKey": %q, "secretKey": %q}], "actions": ["Read", "Write", "List"]}]}`, id, secret)))
	if err != nil {
		return nil, err
	}
	return s, s.Start(ctx)
}

// Start starts it again, with its data and at its address.
func (s *S3) Start(ctx context.Context) error {
	// Only S3 faces the site's network: the other parts ask for no password.
	args := []string{
		"server", "-dir=data", "-ip=" + loopback, "-master.telemetry=false", "-master.telemetry.url=", "-master.peers=none", "-master.electionTimeout=1s",
		"-master.volumeSizeLimitMB=1024", "-volume.max=64", "-volume.minFreeSpace=0", "-filer", "-filer.localSocket=filer.sock",
		"-s3", "-s3.ip.bind=" + s.site.host(), "-s3.localSocket=s3.sock", "-s3.port.iceberg=0", "-s3.iam=false", "-s3.config=" + identitiesFile,
		"-s3.cert.file=" + certificateFile, "-s3.key.file=" + keyFile,
	}
	for i, part := range []string{"s3", "filer", "master", "volume"} {
		args = append(args, "-"+part+".port="+s.ports[i], "-"+part+".port.grpc="+s.ports[4+i])
	}
	cmd := exec.CommandContext(context.WithoutCancel(ctx), s.program, args...)
	cmd.Env, cmd.SysProcAttr = []string{"HOME=" + s.dir, "TMPDIR=" + s.dir, "AWS_EC2_METADATA_DISABLED=true"}, &syscall.SysProcAttr{}
	return s.start(ctx, cmd, syscall.SIGKILL, s.ready)
}

// ready makes the bucket, which to the filer is a directory, and stores a blob in it.
func (s *S3) ready(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+net.JoinHostPort(loopback, s.ports[1])+"/buckets/"+bucket+"/", nil)
	if err != nil {
		return err
	}
	reply, err := (&http.Transport{DialContext: s.site.DialContext, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	reply.Body.Close()
	store, err := blob.OpenS3(ctx, s.Config(), "")
	if err != nil {
		return err
	}
	defer store.Close()
	if err := store.Put(ctx, "ready", make([]byte, 64<<10)); err != nil {
		return err
	}
	return store.Delete(ctx, "ready")
}

// Stop kills it.
func (s *S3) Stop() { s.stop(syscall.SIGKILL) }

// Close stops it and removes its data.
func (s *S3) Close() {
	s.Stop()
	os.RemoveAll(s.dir)
}

// Config is how this process reaches the bucket, from whichever namespace it is in.
func (s *S3) Config() blob.S3 {
	config := blob.S3{Endpoint: "https://" + net.JoinHostPort(s.site.host(), s.ports[0]), Bucket: bucket, CredentialsFile: s.path(credentialsFile), CAFile: s.path(certificateFile)}
	if s.site.Namespace != nil {
		config.Dialer = s.site
	}
	return config
}

// ConfigIn is Config for a service. It puts the files that it names in the service's directory.
func (s *S3) ConfigIn(dir string) (blob.S3, error) {
	credentials, errCredentials := s.share(credentialsFile, dir, "s3-credentials.yaml")
	ca, errCA := s.share(certificateFile, dir, "s3-ca.pem")
	return blob.S3{Endpoint: s.Config().Endpoint, Bucket: bucket, CredentialsFile: credentials, CAFile: ca}, errors.Join(errCredentials, errCA)
}

// NewS3 starts one on the loopback address, until the test ends.
func NewS3(t testing.TB) *S3 {
	t.Helper()
	s, err := StartS3(t.Context(), Site{})
	testenv.Check(t, err)
	t.Cleanup(s.Close)
	return s
}

// Store returns a new, empty part of the bucket, until the test ends.
func (s *S3) Store(t testing.TB) *blob.Store {
	t.Helper()
	store, err := blob.OpenS3(t.Context(), s.Config(), strings.ToLower(rand.Text())+"/")
	testenv.Check(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

// Dir returns a new, empty directory of blobs.
func Dir(t testing.TB) *blob.Store {
	t.Helper()
	store, err := blob.OpenDir(t.TempDir())
	testenv.Check(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

// EachBlobStore runs a suite on a directory and on S3. Each call of store gives a new, empty one.
func EachBlobStore(t *testing.T, suite func(t *testing.T, store func(testing.TB) *blob.Store)) {
	t.Run("directory", func(t *testing.T) { suite(t, Dir) })
	t.Run("s3", func(t *testing.T) { suite(t, NewS3(t).Store) })
}
