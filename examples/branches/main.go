// Command branches is best-of-N. It fills a basket once, and then tries each coupon in a branch: a fork of
// the sandbox with its own copy of the shop. It keeps the branch with the lowest total, and goes on there.
//
//	go run ./examples/branches WELCOME SPRING LOYAL
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/url"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

//go:embed engagement.yaml
var engagementFile string

func main() {
	log.SetFlags(0)
	if len(os.Args) < 2 {
		log.Fatal("usage: branches COUPON...")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second Ctrl-C does not wait for the clean-up.
	if err := run(ctx, os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, coupons []string) (err error) {
	client, err := firebreak.Connect(firebreak.Config{})
	if err != nil {
		return err
	}
	defer client.Close()

	// A closed engagement keeps its name, so each run needs its own.
	name := "branches-" + strings.ToLower(rand.Text()[:8])
	lasting := context.WithoutCancel(ctx)
	if _, err := client.CreateEngagement(lasting, "engagement.yaml", strings.Replace(engagementFile, "name: branches", "name: "+name, 1)); err != nil {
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
	return bestOf(ctx, client, name, coupons)
}

// An attempt is one coupon, tried in one branch.
type attempt struct {
	coupon  string
	sandbox *firebreakv1.Sandbox
	order   order
	err     error
}

func bestOf(ctx context.Context, client *firebreak.Client, engagement string, coupons []string) error {
	parent, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
	if err != nil {
		return err
	}
	for _, item := range []string{"kettle", "blanket"} {
		if _, err := ask(ctx, client, parent, "POST", "/add/"+item); err != nil {
			return err
		}
	}

	// Each attempt starts as soon as its branch is ready.
	var attempts []*attempt
	var running sync.WaitGroup
	defer running.Wait()
	for child, err := range client.Fork(ctx, &firebreakv1.ForkSandboxRequest{
		Source: &firebreakv1.ForkSandboxRequest_Sandbox{Sandbox: parent.GetId()}, Count: uint32(len(coupons)), WithReplicas: true,
	}) {
		if err != nil {
			return err
		}
		a := &attempt{coupon: coupons[len(attempts)], sandbox: child}
		attempts = append(attempts, a)
		running.Go(func() { a.order, a.err = ask(ctx, client, child, "POST", "/coupon/"+url.PathEscape(a.coupon)) })
	}
	running.Wait()

	var scored []*attempt
	for _, a := range attempts {
		if a.err != nil {
			fmt.Printf("%q failed: %v\n", a.coupon, a.err)
			continue
		}
		fmt.Printf("%q makes it %d\n", a.coupon, a.order.Total)
		scored = append(scored, a)
	}
	if len(scored) == 0 {
		return errors.New("no coupon worked; engagement.yaml has those that the shop takes")
	}
	best := slices.MinFunc(scored, func(a, b *attempt) int { return cmp.Compare(a.order.Total, b.order.Total) })
	for _, a := range attempts {
		if a != best {
			if err := client.DeleteBranch(ctx, engagement, a.sandbox.GetBranch()); err != nil {
				return err
			}
		}
	}

	// The winner goes on from where it was, and the first shop has seen none of it.
	kept, err := ask(ctx, client, best.sandbox, "GET", "/")
	if err != nil {
		return err
	}
	first, err := ask(ctx, client, parent, "GET", "/")
	if err != nil {
		return err
	}
	fmt.Printf("the best branch has %q at %d, and main has %q at %d\n", kept.Coupon, kept.Total, first.Coupon, first.Total)
	return nil
}

// An order is what the shop answers with.
type order struct {
	Total  int
	Coupon string
}

// ask makes a request from a sandbox. The name leads to the shop of that sandbox's own branch.
func ask(ctx context.Context, client *firebreak.Client, from *firebreakv1.Sandbox, method, path string) (o order, err error) {
	result, err := client.Exec(ctx, from.GetId(), &firebreakv1.CommandSpec{Argv: []string{"curl", "-fsS", "-X", method, "http://shop.replica.test:8080" + path}})
	if err != nil {
		return o, err
	}
	if command := result.GetCommand(); command.GetExitCode() != 0 {
		return o, fmt.Errorf("%q, with %d attempts denied", result.GetStderr(), command.GetDeniedCount())
	}
	err = json.Unmarshal(result.GetStdout(), &o)
	return o, err
}
