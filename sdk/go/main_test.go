package firebreak_test

import (
	"context"
	"flag"
	"os"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// The examples need a Firebreak, so TestTheGoSDKsExamplesRun in test/ runs this package's binary in its lab.
var examples = flag.Bool("examples", false, "run the examples, in a Firebreak whose engagement shop-q1 has app.shop.test in scope")

// What the examples share, so that each shows only its own subject.
var (
	ctx     = context.Background()
	client  *firebreak.Client
	sandbox *firebreakv1.Sandbox
)

func TestMain(m *testing.M) {
	if flag.Parse(); !*examples {
		must(flag.Set("test.skip", "^Example"))
		os.Exit(m.Run())
	}
	var err error
	client, err = firebreak.Connect(firebreak.Config{})
	must(err)
	sandbox, err = client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: "shop-q1"})
	must(err)
	code := m.Run()
	must(client.DeleteSandbox(ctx, sandbox.GetId()))
	os.Exit(code)
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
