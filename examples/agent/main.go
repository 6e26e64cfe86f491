// Command agent runs a tool-calling loop, loop.py, inside a sandbox. Its calls to the model go through the
// engagement's model channel, where the proxy adds the key and records each step. It prints that record.
//
//	MODEL_API_KEY=... go run ./examples/agent -host HOST -model MODEL [TASK]
//
// HOST serves the Anthropic Messages API. It has no default, so nothing is called unless you name it.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

var (
	//go:embed engagement.yaml
	engagementFile string
	//go:embed loop.py
	loop string

	// hostPattern keeps the flag from being more than one value in the engagement file.
	hostPattern = regexp.MustCompile(`^[A-Za-z0-9.-]+(:[0-9]+)?$`)
)

func main() {
	log.SetFlags(0)
	host := flag.String("host", "", "the name of the model's API, with an optional port")
	model := flag.String("model", "", "the model to ask for")
	flag.Parse()
	key := os.Getenv("MODEL_API_KEY")
	switch {
	case *host == "" || *model == "" || flag.NArg() > 1:
		log.Fatal("usage: agent -host HOST -model MODEL [TASK]")
	case !hostPattern.MatchString(*host):
		log.Fatalf("-host %q is no host's name; give it without https:// or a path", *host)
	case key == "":
		log.Fatalf("set MODEL_API_KEY to your key for %s", *host)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second Ctrl-C does not wait for the clean-up.
	if err := run(ctx, *host, key, *model, cmp.Or(flag.Arg(0), "What is the cheapest thing in the shop?")); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, host, key, model, task string) (err error) {
	client, err := firebreak.Connect(firebreak.Config{})
	if err != nil {
		return err
	}
	defer client.Close()

	// A closed engagement keeps its name, so each run needs its own. The secret has the same.
	name := "agent-" + strings.ToLower(rand.Text()[:8])
	lasting := context.WithoutCancel(ctx)
	if _, err := client.SetSecret(lasting, name, []byte(key)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.DeleteSecret(lasting, name)) }()
	if _, err := client.CreateEngagement(lasting, "engagement.yaml", strings.NewReplacer(": agent", ": "+name, "${HOST}", host).Replace(engagementFile)); err != nil {
		return err
	}
	log.Println("engagement", name)
	defer func() { // This destroys all of its VMs.
		_, closing := client.CloseEngagement(lasting, name)
		err = errors.Join(err, closing)
	}()
	if _, err := client.AwaitReplicas(ctx, name, "main"); err != nil {
		return err
	}

	sandbox, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: name})
	if err != nil {
		return err
	}
	if _, err := client.WriteFile(ctx, firebreak.Path{Sandbox: sandbox.GetId(), Path: "/loop.py"}, strings.NewReader(loop)); err != nil {
		return err
	}
	result, err := client.Exec(ctx, sandbox.GetId(), &firebreakv1.CommandSpec{Argv: []string{"python3", "/loop.py", host, model, task}})
	if err != nil {
		return err
	}
	command := result.GetCommand()
	for _, denial := range command.GetDenials() {
		log.Printf("denied %q: %s", denial.GetDestination(), denial.GetReason())
	}
	if command.GetExitCode() != 0 {
		err = fmt.Errorf("the loop: %s %d: %q", command.GetState(), command.GetExitCode(), result.GetStderr())
	}
	return errors.Join(err, printTrajectory(ctx, client, name))
}

// printTrajectory prints what the proxy saw, which does not depend on the loop's honesty.
func printTrajectory(ctx context.Context, client *firebreak.Client, engagement string) error {
	var tokens uint64
	for event, err := range client.Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: engagement, Kinds: []string{"trajectory"}}) {
		if err != nil {
			return err
		}
		steps, err := firebreak.Steps(event)
		if err != nil {
			return err
		}
		for _, step := range steps {
			fmt.Printf("%-11s %q\n", step.GetKind(), step.GetText()) // Quoted, since a model or a page wrote it.
		}
		tokens += event.GetTrajectory().GetInputTokens() + event.GetTrajectory().GetOutputTokens()
	}
	fmt.Println(tokens, "tokens")
	return nil
}
