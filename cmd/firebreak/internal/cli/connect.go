package cli

import (
	"fmt"
	"os"

	"google.golang.org/grpc"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/contexts"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// choose decides which cluster to call. A token that is given stands in for FIREBREAK_TOKEN and for a context's.
func (a *app) choose(token string) (contexts.Choice, error) {
	flags := contexts.Settings{Context: a.context, Tenant: a.tenant}
	if a.given("context") && a.context == "" { // An unset variable in a script must not mean the current one.
		return contexts.Choice{}, fmt.Errorf("--context is empty; give a name, or %s", contexts.Dev)
	}
	if a.given("data-dir") {
		flags.DataDir = a.dataDir
	}
	env := contexts.Settings{
		Context: os.Getenv("FIREBREAK_CONTEXT"), DataDir: os.Getenv("FIREBREAK_DATA_DIR"), Address: os.Getenv("FIREBREAK_ADDR"),
		Token: os.Getenv("FIREBREAK_TOKEN"), CA: os.Getenv("FIREBREAK_CA"), Tenant: os.Getenv("FIREBREAK_TENANT"),
	}
	if token != "" {
		if env.Token = ""; env.Address != "" {
			env.Token = token
		}
	}
	choice, err := contexts.Choose(flags, env, func() (*contexts.File, error) { return contexts.Load(contexts.Path()) })
	if token != "" {
		choice.Token = token
	}
	return choice, err
}

// configFor leaves the SDK nothing to fill in from another cluster.
func (a *app) configFor(choice contexts.Choice) (firebreak.Config, error) {
	config := firebreak.Config{Address: choice.Address, Token: choice.Token, CA: choice.CA, Tenant: choice.Tenant, DataDir: a.dataDir}
	if choice.Name != "" {
		if config.DataDir = os.DevNull; choice.Token == "" {
			return config, fmt.Errorf("the context %s has no token; give it one with `firebreak context set %s --token-file FILE`", choice.Name, choice.Name)
		}
	}
	if choice.Overruled {
		for _, name := range []string{"FIREBREAK_ADDR", "FIREBREAK_TOKEN", "FIREBREAK_CA", "FIREBREAK_TENANT"} {
			if err := os.Unsetenv(name); err != nil {
				return config, err
			}
		}
	}
	if a.status != nil {
		config.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(&a.status.moved)}
	}
	return config, nil
}

// config says how to reach the cluster that the flags, the variables and the current context choose.
func (a *app) config() (firebreak.Config, error) {
	choice, err := a.choose("")
	if err != nil {
		return firebreak.Config{}, err
	}
	return a.configFor(choice)
}

func (a *app) connect() (*firebreak.Client, error) {
	config, err := a.config()
	if err != nil {
		return nil, err
	}
	return firebreak.Connect(config)
}
