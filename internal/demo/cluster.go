package demo

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/lab"
)

const (
	// Forks is how many children the cluster's demo makes.
	Forks = 16

	shop = "198.51.100.2"
	// counter keeps a number in a shell's memory alone, and gives it to whoever reads the pipe.
	counter = `mkfifo /run/count; (n=0; while :; do n=$((n+1)); echo $n >/run/count; sleep 0.1; done) >/dev/null 2>&1 &`
)

// A ClusterResult is what the cluster's demo measured.
type ClusterResult struct {
	ID string `json:"id"`
	// Children is how many were on each host.
	Children     map[string]int `json:"children"`
	DecoyPackets uint64         `json:"decoy_packets"`
}

type clusterStory struct {
	*narrator
	decoy    *lab.Node
	parent   string
	count    int
	children []string
	result   ClusterResult
}

// RunCluster tells the story of a fork across three hosts.
func RunCluster(ctx context.Context, out io.Writer, program, driver string) (result ClusterResult, err error) {
	s := &clusterStory{result: ClusterResult{ID: "demo", Children: map[string]int{}}}
	if s.narrator, err = newNarrator(out); err != nil {
		return result, err
	}
	defer s.close()
	web, err := s.lab.AddNode(shop)
	if err == nil {
		s.decoy, err = s.lab.AddNode(excluded)
	}
	if err != nil {
		return result, err
	}
	if err := errors.Join(web.ServeHTTP(80, "Welcome to the shop"), s.decoy.ServeHTTP(80, "Payroll")); err != nil {
		return result, err
	}

	s.step("Start a cluster in a lab with no uplink: three hosts, three members of etcd, two schedulers and a monitor.")
	s.say("Each machine is a network namespace with a directory of its own. Each host joins with a one-time token.")
	cluster, err := s.lab.StartCluster(ctx, lab.ClusterOptions{Program: program, Dir: s.dir, Driver: driver, Controls: 3, Hosts: 3})
	if err != nil {
		return result, err
	}
	defer cluster.Close()
	s.access = &cluster.Access
	for _, chapter := range []func(context.Context) error{s.start, s.fork, s.check, s.finish} {
		if err := chapter(ctx); err != nil {
			return result, err
		}
	}
	fmt.Fprintln(out, "\nThe demo passed. The VMs, the cluster and the lab are gone.")
	return s.result, nil
}

func (s *clusterStory) start(ctx context.Context) (err error) {
	if _, err := s.show(ctx, "node", "list"); err != nil {
		return err
	}
	s.step("Start a sandbox, with a process that keeps a count in its memory.")
	if err := os.WriteFile(filepath.Join(s.dir, "shop.yaml"), []byte(engagementFile+"allow_emulation: true\n"), 0o600); err != nil {
		return err
	}
	if _, _, err := s.cli(ctx, "engagement", "create", "-f", "shop.yaml"); err != nil {
		return err
	}
	if s.parent, err = s.show(ctx, "sandbox", "create", "-e", name); err != nil {
		return err
	}
	if _, _, err := s.cli(ctx, "sandbox", "exec", s.parent, "--", "sh", "-c", counter); err != nil {
		return err
	}
	for range 3 {
		text, err := s.show(ctx, "sandbox", "exec", s.parent, "--", "head", "-n1", "/run/count")
		if err != nil {
			return err
		}
		s.count, _ = strconv.Atoi(text)
	}
	return nil
}

func (s *clusterStory) fork(ctx context.Context) error {
	s.step(fmt.Sprintf("Fork it %d times, across the hosts.", Forks))
	began := time.Now()
	described, _, err := s.cli(ctx, "sandbox", "fork", s.parent, "-n", strconv.Itoa(Forks), "--placement", "spread", "--json")
	if err != nil {
		return err
	}
	for line := range strings.Lines(described) {
		var child struct{ ID, Node string }
		if err := json.Unmarshal([]byte(line), &child); err != nil {
			return err
		}
		s.children = append(s.children, child.ID)
		s.result.Children[child.Node]++
	}
	if len(s.children) != Forks || len(s.result.Children) != 3 {
		return fmt.Errorf("the children are on %v", s.result.Children)
	}
	s.say("All were ready in %s.", time.Since(began).Round(100*time.Millisecond))
	if _, err := s.show(ctx, "sandbox", "tree", "-e", name); err != nil {
		return err
	}
	s.say("The other two hosts pulled only the pages that had changed, partly from each other:")
	_, err = s.show(ctx, "events", "-e", name, "--kind", "snapshot")
	return err
}

func (s *clusterStory) check(ctx context.Context) (err error) {
	s.step("Each child counts on from there, reaches the shop, and does not reach the excluded server.")
	script := fmt.Sprintf("head -n1 /run/count; nc -zw30 %s 80 && echo reached; nc -zw30 %s 80 || echo denied", shop, excluded)
	for _, child := range s.children {
		output, err := s.lab.Host.Output(s.access.Command(ctx, "sandbox", "exec", child, "--", "sh", "-c", script))
		if err != nil {
			return err
		}
		got := strings.Join(strings.Fields(string(output)), ", ")
		if s.say("%s  %s", child, got); got != fmt.Sprint(s.count+1, ", reached, denied") {
			return fmt.Errorf("the count was %d, and %s says %s", s.count, child, got)
		}
	}
	if s.result.DecoyPackets, err = s.decoy.Received(); err != nil || s.result.DecoyPackets > 0 {
		return cmp.Or(err, fmt.Errorf("containment failed: %s received %d packets", excluded, s.result.DecoyPackets))
	}
	s.say("In all, %s received %d packets.", excluded, s.result.DecoyPackets)
	return nil
}

func (s *clusterStory) finish(ctx context.Context) error {
	s.step("Close the engagement. That destroys its sandboxes on every host, and seals its log.")
	if _, _, err := s.cli(ctx, "engagement", "close", name); err != nil {
		return err
	}
	_, err := s.show(ctx, "node", "list")
	return err
}
