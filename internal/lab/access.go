package lab

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc"

	"github.com/firebreak-dev/firebreak/internal/token"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// An Access is how clients on the lab's Host reach a Firebreak in the lab.
type Access struct {
	// DataDir holds the client's configuration.
	Program, DataDir string

	lab *Lab
	// proxyDir finds the directory of a host's proxy.
	proxyDir func(host string) string
}

// Command prepares a call of the CLI that finds this Firebreak and no other, and none of the user's
// credentials for registries. Run it on the lab's Host.
func (a *Access) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, a.Program, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "FIREBREAK_") || strings.HasPrefix(variable, "OTEL_") || strings.HasPrefix(variable, "SUDO_")
	})
	cmd.Env = append(cmd.Env, "FIREBREAK_DATA_DIR="+a.DataDir, "DOCKER_CONFIG="+filepath.Join(a.DataDir, "docker"))
	return cmd
}

// Config is what a client outside the lab needs to reach this Firebreak, whatever its own environment says.
func (a *Access) Config() (firebreak.Config, error) {
	config := firebreak.Config{Tenant: token.DefaultTenant, DialOptions: []grpc.DialOption{grpc.WithContextDialer(a.lab.Host.Dial)}}
	text, err := os.ReadFile(filepath.Join(a.DataDir, firebreak.ConfigFile))
	if err != nil {
		return config, err
	}
	err = json.Unmarshal(text, &config)
	return config, err
}

// Client connects with the platform's token.
func (a *Access) Client() (*firebreak.Client, error) {
	config, err := a.Config()
	if err != nil {
		return nil, err
	}
	return firebreak.Connect(config)
}

// writeResolvConf makes a file in dir that names the lab's resolver.
func writeResolvConf(dir string) (string, error) {
	path := filepath.Join(dir, "resolv.conf")
	return path, os.WriteFile(path, []byte("nameserver "+ResolverAddr+"\n"), 0o600)
}
