// Package firebreak is the Go client for Firebreak's API.
//
// Connect finds a local `firebreak dev` by itself. A Client has a method for every call of the API, and
// is safe for concurrent use. Errors from the server are gRPC statuses: read them with status.Code.
//
// Lists and streams of messages are iterators. One makes no call until its loop starts, and leaving
// the loop ends the call. Streams of bytes are an io.Reader or an io.Writer. Each call ends with its
// context.
package firebreak

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// Config says how to reach the API. Each empty field is taken from its environment variable, and
// failing that from the data directory of `firebreak dev`.
type Config struct {
	// Address is HOST:PORT, or several with commas, of which the first that answers is used. FIREBREAK_ADDR.
	Address string `json:"address"`
	// Token authenticates every call. FIREBREAK_TOKEN.
	Token string `json:"token"`
	// CA is the PEM that signed the server's certificate, or the path of a file with it.
	// FIREBREAK_CA. With none at all, the system's CAs are trusted.
	CA string `json:"ca"`

	// Tenant is for a platform token that works in another tenant than its own. FIREBREAK_TENANT.
	Tenant string `json:"-"`
	// DataDir defaults to DefaultDataDir.
	DataDir string `json:"-"`
	// Patience is how long a command's output and input wait for a service to come back. 0 means DefaultPatience, and less means not at all.
	Patience time.Duration `json:"-"`
	// DialOptions are added to the client's own.
	DialOptions []grpc.DialOption `json:"-"`
}

// ConfigFile is where, in its data directory, `firebreak dev` writes a Config for its user.
const ConfigFile = "client.json"

// DefaultDataDir is FIREBREAK_DATA_DIR, or else firebreak in the user's data directory.
func DefaultDataDir() string {
	home, _ := os.UserHomeDir()
	shared := cmp.Or(os.Getenv("XDG_DATA_HOME"), filepath.Join(home, ".local", "share"))
	return cmp.Or(os.Getenv("FIREBREAK_DATA_DIR"), filepath.Join(shared, "firebreak"))
}

func (c Config) complete() (Config, error) {
	c.Address = cmp.Or(c.Address, os.Getenv("FIREBREAK_ADDR"))
	c.Token = cmp.Or(c.Token, os.Getenv("FIREBREAK_TOKEN"))
	c.CA = cmp.Or(c.CA, os.Getenv("FIREBREAK_CA"))
	c.Tenant = cmp.Or(c.Tenant, os.Getenv("FIREBREAK_TENANT"))
	if c.Address != "" && c.Token != "" && c.CA != "" {
		return c, nil
	}
	dir := cmp.Or(c.DataDir, DefaultDataDir())
	var local Config
	text, err := os.ReadFile(filepath.Join(dir, ConfigFile))
	if err == nil {
		err = json.Unmarshal(text, &local)
	}
	switch {
	case err == nil:
		c.Address, c.Token, c.CA = cmp.Or(c.Address, local.Address), cmp.Or(c.Token, local.Token), cmp.Or(c.CA, local.CA)
	case c.Address != "" && c.Token != "":
	case errors.Is(err, fs.ErrNotExist):
		return c, fmt.Errorf("no Firebreak found in %s; start `firebreak dev`, or set FIREBREAK_ADDR, FIREBREAK_TOKEN and FIREBREAK_CA", dir)
	default:
		return c, fmt.Errorf("reading %s: %w", filepath.Join(dir, ConfigFile), err)
	}
	return c, nil
}

func (c Config) tls() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS13}
	if c.CA == "" {
		return config, nil
	}
	text := []byte(c.CA)
	if !strings.Contains(c.CA, "-----BEGIN") {
		var err error
		if text, err = os.ReadFile(c.CA); err != nil {
			return nil, fmt.Errorf("reading the CA: %w", err)
		}
	}
	config.RootCAs = x509.NewCertPool()
	if !config.RootCAs.AppendCertsFromPEM(text) {
		return nil, errors.New("the CA holds no PEM certificate")
	}
	return config, nil
}

// A Client calls one Firebreak. Its fields are the generated clients, for a call's rarer options.
type Client struct {
	Tenants     firebreakv1.TenantServiceClient
	Engagements firebreakv1.EngagementServiceClient
	Board       firebreakv1.BoardServiceClient
	Templates   firebreakv1.TemplateServiceClient
	Sandboxes   firebreakv1.SandboxServiceClient
	Snapshots   firebreakv1.SnapshotServiceClient
	Replicas    firebreakv1.ReplicaServiceClient
	Holds       firebreakv1.HoldServiceClient
	Halts       firebreakv1.HaltServiceClient
	Secrets     firebreakv1.SecretServiceClient
	Cluster     firebreakv1.ClusterServiceClient
	Commands    firebreakv1.CommandServiceClient
	Files       firebreakv1.FileServiceClient
	Ports       firebreakv1.PortServiceClient
	Evidence    firebreakv1.EventServiceClient
	Listener    firebreakv1.CallbackServiceClient
	Console     firebreakv1.ConsoleServiceClient
	Networks    firebreakv1.NetworkServiceClient
	Upkeep      firebreakv1.UpkeepServiceClient
	Audits      firebreakv1.AuditServiceClient
	// Bundles exports, signs and redacts the log that Evidence reads.
	Bundles      firebreakv1.EvidenceServiceClient
	Trajectories firebreakv1.TrajectoryServiceClient
	Decoys       firebreakv1.DecoyServiceClient

	conn     *grpc.ClientConn
	patience time.Duration
}

// Connect returns a client. It reaches the server at the first call.
func Connect(config Config) (*Client, error) {
	config, err := config.complete()
	if err != nil {
		return nil, err
	}
	secure, err := config.tls()
	if err != nil {
		return nil, err
	}
	var servers resolver.State
	for address := range strings.SplitSeq(config.Address, ",") {
		address = strings.TrimSpace(address)
		servers.Addresses = append(servers.Addresses, resolver.Address{Addr: address, ServerName: address})
	}
	fixed := manual.NewBuilderWithScheme("firebreak")
	fixed.InitialState(servers)
	conn, err := grpc.NewClient("firebreak:///"+servers.Addresses[0].Addr, append([]grpc.DialOption{
		grpc.WithResolvers(fixed),
		grpc.WithTransportCredentials(credentials.NewTLS(secure)),
		grpc.WithPerRPCCredentials(bearer{strings.TrimSpace(config.Token), config.Tenant}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second, Timeout: 30 * time.Second}),
	}, config.DialOptions...)...)
	if err != nil {
		return nil, err
	}
	return &Client{
		Tenants: firebreakv1.NewTenantServiceClient(conn), Engagements: firebreakv1.NewEngagementServiceClient(conn),
		Board:     firebreakv1.NewBoardServiceClient(conn),
		Templates: firebreakv1.NewTemplateServiceClient(conn), Sandboxes: firebreakv1.NewSandboxServiceClient(conn),
		Snapshots: firebreakv1.NewSnapshotServiceClient(conn), Cluster: firebreakv1.NewClusterServiceClient(conn),
		Commands: firebreakv1.NewCommandServiceClient(conn), Files: firebreakv1.NewFileServiceClient(conn),
		Replicas: firebreakv1.NewReplicaServiceClient(conn), Halts: firebreakv1.NewHaltServiceClient(conn),
		Holds: firebreakv1.NewHoldServiceClient(conn), Secrets: firebreakv1.NewSecretServiceClient(conn),
		Listener: firebreakv1.NewCallbackServiceClient(conn),
		Console:  firebreakv1.NewConsoleServiceClient(conn), Networks: firebreakv1.NewNetworkServiceClient(conn),
		Upkeep: firebreakv1.NewUpkeepServiceClient(conn), Audits: firebreakv1.NewAuditServiceClient(conn),
		Evidence: firebreakv1.NewEventServiceClient(conn), Ports: firebreakv1.NewPortServiceClient(conn),
		Bundles: firebreakv1.NewEvidenceServiceClient(conn), Trajectories: firebreakv1.NewTrajectoryServiceClient(conn),
		Decoys: firebreakv1.NewDecoyServiceClient(conn),
		conn:   conn, patience: cmp.Or(config.Patience, DefaultPatience),
	}, nil
}

// Conn is the authenticated connection.
func (c *Client) Conn() *grpc.ClientConn { return c.conn }

// Close disconnects. Sandboxes and commands go on.
func (c *Client) Close() error { return c.conn.Close() }

type bearer struct{ token, tenant string }

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	headers := map[string]string{"authorization": "Bearer " + b.token}
	if b.tenant != "" {
		headers["firebreak-tenant"] = b.tenant
	}
	return headers, nil
}

func (bearer) RequireTransportSecurity() bool { return true }

// copyOf returns a request that may be changed. That of nil is an empty one.
func copyOf[M proto.Message](req M) M {
	empty := req.ProtoReflect().Type().New().Interface().(M) //nolint:forcetypeassert // It is of req's type.
	proto.Merge(empty, req)
	return empty
}
