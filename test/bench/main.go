// Command bench measures Firebreak beside a baseline in the same run, in a lab with no uplink. It
// prints the results as JSON, and a table on standard error. It needs root.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/template"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

type result struct {
	Name     string  `json:"name"`
	Unit     string  `json:"unit"`
	Value    float64 `json:"value"`
	Baseline float64 `json:"baseline"`
}

// A rig has the product, and beside it a bare host with the same driver and image.
type rig struct {
	client *firebreak.Client
	bare   *machine.Host
	rounds int
}

const engagement = "bench"

var firstCommand = []string{"sh", "-c", "true"}

var measures = map[string]func(*rig, context.Context) (value, baseline time.Duration, err error){
	"create": (*rig).create,
	"exec":   (*rig).exec,
}

func main() {
	log.SetFlags(0)
	prefix := flag.String("prefix", ".", "the installation to measure")
	only := flag.String("only", "", "one measure")
	driver := flag.String("driver", "auto", "the driver")
	rounds := flag.Int("rounds", 31, "samples of each")
	flag.Parse()
	names := slices.Sorted(maps.Keys(measures))
	if *only != "" {
		if measures[*only] == nil {
			log.Fatalf("unknown measure %q; there are %v", *only, names)
		}
		names = []string{*only}
	}
	if err := run(install.Prefix(*prefix), *driver, *rounds, names); err != nil {
		log.Fatal(err)
	}
}

func run(prefix install.Prefix, driver string, rounds int, names []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	dir, err := os.MkdirTemp("/var/tmp", "firebreak-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	candidates, err := machine.Candidates(driver, prefix)
	if err != nil {
		return err
	}
	config := machine.Config{Dir: filepath.Join(dir, "bare"), Image: prefix.Image(template.BaseName), FirstUID: 1_898_000_000, BootTimeout: machine.DefaultBootTimeout, Bare: true}
	bare, attempts, err := machine.Choose(ctx, config, candidates, machine.SizeOf(template.Base()))
	if err != nil {
		return err
	}
	defer bare.Close()
	driver = attempts[len(attempts)-1].Name

	l, err := lab.New()
	if err != nil {
		return err
	}
	defer l.Close()
	dev, err := l.StartDev(ctx, prefix.Program(), dir, driver)
	if err != nil {
		return err
	}
	defer dev.Stop() //nolint:errcheck // The results are in by then.
	r := &rig{bare: bare, rounds: rounds}
	if r.client, err = dev.Client(); err != nil {
		return err
	}
	defer r.client.Close()
	if _, err := r.client.CreateEngagement(ctx, "bench", "name: "+engagement+"\nexpires: 2h\nscope: {include: [198.51.100.0/28]}"); err != nil {
		return err
	}

	log.Printf("%s %s; medians of %d", driver, bare.Info().Version, rounds)
	var results []result
	for _, name := range names {
		value, baseline, err := measures[name](r, ctx)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		got := result{name, "ms", float64(value.Microseconds()) / 1000, float64(baseline.Microseconds()) / 1000}
		log.Printf("%-8s %8.1f ms, baseline %8.1f ms, %.2f times", name, got.Value, got.Baseline, got.Value/got.Baseline)
		results = append(results, got)
	}
	return json.NewEncoder(os.Stdout).Encode(results)
}

// A sample does the thing to be timed, and returns how to clear up after it.
type sample func() (cleanUp func() error, err error)

// compare alternates the two, so that both meet the same noise, and drops a first round of each.
func (r *rig) compare(ours, bare sample) (value, baseline time.Duration, err error) {
	var times [2][]time.Duration
	for range r.rounds + 1 {
		for i, take := range []sample{ours, bare} {
			began := time.Now()
			cleanUp, err := take()
			times[i] = append(times[i], time.Since(began))
			if cleanUp != nil {
				err = errors.Join(err, cleanUp())
			}
			if err != nil {
				return 0, 0, err
			}
		}
	}
	median := func(times []time.Duration) time.Duration { return slices.Sorted(slices.Values(times[1:]))[r.rounds/2] }
	return median(times[0]), median(times[1]), nil
}

func (r *rig) runIn(ctx context.Context, sandbox string) error {
	reply, err := r.client.Exec(ctx, sandbox, &firebreakv1.CommandSpec{Argv: firstCommand})
	if err == nil && reply.GetCommand().GetExitCode() != 0 {
		return fmt.Errorf("the command failed: %v", reply)
	}
	return err
}

// create is from the API call to the end of a first command. The baseline restores the same snapshot
// with its namespace and disk and runs the same command, with no service, proxy or evidence, and
// without giving the guest entropy, the time or a name.
func (r *rig) create(ctx context.Context) (value, baseline time.Duration, err error) {
	return r.compare(func() (func() error, error) {
		sandbox, err := r.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
		if err != nil {
			return nil, err
		}
		return func() error { return r.client.DeleteSandbox(ctx, sandbox.GetId()) }, r.runIn(ctx, sandbox.GetId())
	}, func() (func() error, error) {
		m, err := r.bare.Create(ctx, ids.New("bare"), machine.SizeOf(template.Base()))
		if err != nil {
			return nil, err
		}
		_, err = m.Run(ctx, firstCommand...)
		return m.Destroy, err
	})
}

// exec is a command in a running sandbox. The baseline sends it straight to a guest's agent.
func (r *rig) exec(ctx context.Context) (value, baseline time.Duration, err error) {
	sandbox, err := r.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
	if err != nil {
		return 0, 0, err
	}
	m, err := r.bare.Create(ctx, ids.New("bare"), machine.SizeOf(template.Base()))
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, m.Destroy(), r.client.DeleteSandbox(ctx, sandbox.GetId())) }()
	return r.compare(func() (func() error, error) { return nil, r.runIn(ctx, sandbox.GetId()) }, func() (func() error, error) {
		_, err := m.Run(ctx, firstCommand...)
		return nil, err
	})
}
