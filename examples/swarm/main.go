// Command swarm has several sandboxes map a site together. They cannot reach each other, so they share out
// the pages on the engagement's board, and each page is fetched once. worker.py is what they run.
//
//	go run ./examples/swarm -n 3
package main

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

var (
	//go:embed engagement.yaml
	engagementFile string
	//go:embed worker.py
	worker string
)

func main() {
	log.SetFlags(0)
	size := flag.Int("n", 3, "how many workers, from 1 to 256")
	if flag.Parse(); flag.NArg() > 0 || *size < 1 || *size > 256 {
		log.Fatal("usage: swarm [-n WORKERS], with 1 to 256 workers")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second Ctrl-C does not wait for the clean-up.
	if err := run(ctx, *size); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, size int) (err error) {
	client, err := firebreak.Connect(firebreak.Config{})
	if err != nil {
		return err
	}
	defer client.Close()

	// A closed engagement keeps its name, so each run needs its own.
	name := "swarm-" + strings.ToLower(rand.Text()[:8])
	lasting := context.WithoutCancel(ctx)
	if _, err := client.CreateEngagement(lasting, "engagement.yaml", strings.Replace(engagementFile, "name: swarm", "name: "+name, 1)); err != nil {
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
	if err := crawl(ctx, client, name, size); err != nil {
		return err
	}

	for message, err := range client.Messages(ctx, &firebreakv1.ReadMessagesRequest{Engagement: name, Topic: "pages"}) {
		if err != nil {
			return err
		}
		// The text is the guest's word. The author is Firebreak's.
		fmt.Printf("%q by %s\n", message.GetText(), message.GetAuthor().GetSandbox())
	}
	return nil
}

// crawl returns once every worker has ended. One that fails stops the rest, which would wait for its pages.
func crawl(ctx context.Context, client *firebreak.Client, engagement string, size int) error {
	parent, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
	if err != nil {
		return err
	}
	if _, err := client.WriteFile(ctx, firebreak.Path{Sandbox: parent.GetId(), Path: "/worker.py"}, strings.NewReader(worker)); err != nil {
		return err
	}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var workers sync.WaitGroup
	for child, err := range client.Fork(ctx, &firebreakv1.ForkSandboxRequest{
		Source: &firebreakv1.ForkSandboxRequest_Sandbox{Sandbox: parent.GetId()}, Count: uint32(size),
	}) {
		if err != nil {
			fail(err)
			break
		}
		workers.Go(func() {
			result, err := client.Exec(ctx, child.GetId(), &firebreakv1.CommandSpec{Argv: []string{"python3", "/worker.py"}})
			if command := result.GetCommand(); err != nil {
				fail(err)
			} else if command.GetExitCode() != 0 {
				fail(fmt.Errorf("the worker in %s: %s %d: %q", child.GetId(), command.GetState(), command.GetExitCode(), result.GetStderr()))
			}
		})
	}
	if err := begin(ctx, client, engagement, size); err != nil {
		fail(err)
	}
	workers.Wait()
	return context.Cause(ctx)
}

// begin posts the first page, once every worker has said that it is ready.
func begin(ctx context.Context, client *firebreak.Client, engagement string, size int) error {
	ready := map[string]bool{}
	for message, err := range client.FollowMessages(ctx, &firebreakv1.ReadMessagesRequest{Engagement: engagement, Topic: "ready"}) {
		if err != nil {
			return err
		}
		if ready[message.GetAuthor().GetSandbox()] = true; len(ready) == size {
			break
		}
	}
	_, err := client.PostMessage(ctx, &firebreakv1.PostMessageRequest{Engagement: engagement, Topic: "found", Text: "/"})
	return err
}
