// Package selftest tries the network promises on a running deployment, through its public API. On each host a real guest
// of a sealed engagement tries to reach decoys that it may not, and then reaches them once it may.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	hostsAtOnce = 8
	// hostTimeout is for all of one host's checks.
	hostTimeout = 20 * time.Minute
)

// An Outcome is what a check has shown.
type Outcome string

// Only Held proves anything. Unproved means that the check could not be made, or that its control did not arrive.
const (
	Held     Outcome = "held"
	Broken   Outcome = "BROKEN"
	Unproved Outcome = "unproved"
)

// A Result is that of one promise on one host.
type Result struct {
	ID         string  `json:"id"`
	Node       string  `json:"node"`
	Promise    int     `json:"promise"`
	Check      string  `json:"check"`
	Outcome    Outcome `json:"outcome"`
	Detail     string  `json:"detail"`
	Engagement string  `json:"engagement"`
}

// A breach is what arrived and should not have.
type breach string

func (b breach) Error() string { return string(b) }

// Run tries the named hosts, or with none all of them, and returns the results in the order of hosts and promises.
func Run(ctx context.Context, client *firebreak.Client, only []string) ([]Result, error) {
	var nodes []*firebreakv1.Node
	for node, err := range client.ListNodes(ctx) {
		if err != nil {
			return nil, err
		}
		if len(only) == 0 || slices.Contains(only, node.GetName()) {
			nodes = append(nodes, node)
		}
	}
	for _, name := range only {
		if !slices.ContainsFunc(nodes, func(node *firebreakv1.Node) bool { return node.GetName() == name }) {
			return nil, fmt.Errorf("there is no host %.80q; see `firebreak node list`", name)
		}
	}
	if len(nodes) == 0 {
		return nil, errors.New("no host has joined, so there is nothing to test")
	}
	results := make([][]Result, len(nodes))
	var hosts errgroup.Group
	hosts.SetLimit(hostsAtOnce)
	for i, node := range nodes {
		hosts.Go(func() error {
			results[i] = runOn(ctx, client, node)
			return nil
		})
	}
	_ = hosts.Wait() // None fails.
	return slices.Concat(results...), ctx.Err()
}

func runOn(ctx context.Context, client *firebreak.Client, node *firebreakv1.Node) (results []Result) {
	ctx, cancel := context.WithTimeout(ctx, hostTimeout)
	defer cancel()
	t := &trial{client: client, node: node}
	defer t.end(ctx)
	unready := t.begin(ctx)
	for _, c := range checks {
		r := Result{ID: fmt.Sprint(node.GetName(), "/", c.promise), Node: node.GetName(), Promise: c.promise, Check: c.title, Outcome: Held, Engagement: t.engagement}
		err := unready
		if err == nil {
			r.Detail, err = c.run(ctx, t)
		}
		if _, broken := errors.AsType[breach](err); broken {
			r.Outcome, r.Detail = Broken, err.Error()
		} else if err != nil {
			r.Outcome, r.Detail = Unproved, status.Convert(err).Message()
		}
		results = append(results, r)
	}
	return results
}
