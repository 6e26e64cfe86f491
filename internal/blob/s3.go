package blob

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"go.yaml.in/yaml/v3"
	cloud "gocloud.dev/blob"
	"gocloud.dev/blob/s3blob"
)

// S3 names a bucket. Nothing comes from the environment, the home directory or a metadata service.
type S3 struct {
	// Endpoint is a URL with no path.
	Endpoint string `yaml:"endpoint,omitempty"`
	// Region is us-east-1 by default, which servers that have no regions accept.
	Region string `yaml:"region,omitempty"`
	Bucket string `yaml:"bucket,omitempty"`
	// Prefix comes before every key, so that clusters can share a bucket.
	Prefix string `yaml:"prefix,omitempty"`
	// CredentialsFile has access_key_id, secret_access_key and perhaps session_token, in YAML. It is read
	// again each minute, so it can be replaced at any time.
	CredentialsFile string `yaml:"credentials_file,omitempty"`
	// CAFile has the CAs by which the server is verified, in place of the host's.
	CAFile string `yaml:"ca_file,omitempty"`
	// VirtualHosts puts the bucket in the host's name, and not in the path.
	VirtualHosts bool `yaml:"virtual_hosts,omitempty"`
	// Dialer, if set, makes the connections.
	Dialer interface {
		DialContext(ctx context.Context, network, address string) (net.Conn, error)
	} `yaml:"-"`
}

var bucketPattern = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$`)

// Check says what is wrong with it, without reading a file.
func (c S3) Check() error {
	u, err := url.Parse(c.Endpoint)
	switch {
	case err != nil || (u.Scheme != "https" && u.Scheme != "http") || u.Host == "" || u.User != nil || len(u.Path) > 1 || u.RawQuery != "":
		return errors.New("endpoint must be like https://HOST:PORT, with no user and no path")
	case !bucketPattern.MatchString(c.Bucket):
		return fmt.Errorf("bucket must be 3 to 63 small letters, digits, dots and hyphens, and is %.80q", c.Bucket)
	case c.CredentialsFile == "":
		return errors.New("credentials_file is required")
	case checkPrefix(c.Prefix) != nil:
		return fmt.Errorf("prefix must be names that each end in a slash, and is %.80q", c.Prefix)
	}
	return nil
}

func (c S3) credentials(context.Context) (aws.Credentials, error) {
	text, err := os.ReadFile(c.CredentialsFile)
	if err != nil {
		// Not wrapped, or it would pass for a blob that does not exist.
		return aws.Credentials{}, errors.New("credentials_file: " + err.Error())
	}
	var key struct {
		ID     string `yaml:"access_key_id"`
		Secret string `yaml:"secret_access_key"`
		Token  string `yaml:"session_token"`
	}
	// The parser's error could quote the secret.
	if yaml.Unmarshal(text, &key) != nil || key.ID == "" || key.Secret == "" {
		return aws.Credentials{}, fmt.Errorf("%s must be YAML with access_key_id and secret_access_key", c.CredentialsFile)
	}
	return aws.Credentials{AccessKeyID: key.ID, SecretAccessKey: key.Secret, SessionToken: key.Token, CanExpire: true, Expires: time.Now().Add(time.Minute)}, nil
}

// transport uses no proxy, whatever the environment says.
func (c S3) transport() (*http.Transport, error) {
	t := &http.Transport{
		DialContext: (&net.Dialer{Timeout: 5 * time.Second, KeepAlive: 5 * time.Second}).DialContext, TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: 30 * time.Second, ResponseHeaderTimeout: time.Minute, IdleConnTimeout: 30 * time.Second,
		MaxConnsPerHost: 128, MaxIdleConnsPerHost: 32, DisableCompression: true,
	}
	if c.Dialer != nil {
		t.DialContext = c.Dialer.DialContext
	}
	if c.CAFile == "" {
		return t, nil
	}
	text, err := os.ReadFile(c.CAFile)
	if t.TLSClientConfig.RootCAs = x509.NewCertPool(); err == nil && !t.TLSClientConfig.RootCAs.AppendCertsFromPEM(text) {
		err = fmt.Errorf("%s holds no PEM certificate", c.CAFile)
	}
	return t, err
}

// OpenS3 opens the part of a bucket that is under a prefix, after the bucket's own. It reads its files
// but sends nothing, so a service can start while the server is down; Ping tries it.
func OpenS3(ctx context.Context, c S3, prefix string) (*Store, error) {
	if err := errors.Join(c.Check(), checkPrefix(prefix)); err != nil {
		return nil, fmt.Errorf("S3: %w", err)
	}
	_, errKey := c.credentials(ctx)
	transport, err := c.transport()
	if err = errors.Join(errKey, err); err != nil {
		return nil, fmt.Errorf("S3: %w", err)
	}
	// Built by hand: the SDK's own configuration would look for credentials in the cloud's metadata service.
	client := s3.New(s3.Options{
		BaseEndpoint: &c.Endpoint, Region: cmp.Or(c.Region, "us-east-1"), UsePathStyle: !c.VirtualHosts,
		Credentials: aws.NewCredentialsCache(aws.CredentialsProviderFunc(c.credentials)),
		HTTPClient:  &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }},
		// Not every server knows the newer checksums.
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenRequired, ResponseChecksumValidation: aws.ResponseChecksumValidationWhenRequired,
	})
	bucket, err := s3blob.OpenBucket(ctx, client, c.Bucket, &s3blob.Options{RequestChecksumCalculation: aws.RequestChecksumCalculationWhenRequired})
	if err != nil {
		return nil, err
	}
	return &Store{bucket: cloud.PrefixedBucket(bucket, c.Prefix+prefix), close: transport.CloseIdleConnections}, nil
}

// lacksBucket tells a bucket that is missing from a blob that is, which gocloud does not.
func lacksBucket(err error) bool {
	refusal, ok := errors.AsType[smithy.APIError](err)
	return ok && refusal.ErrorCode() == "NoSuchBucket"
}
