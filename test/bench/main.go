// Command bench measures Firebreak beside a baseline in the same run, in a lab with no uplink. It
// prints the results as JSON, and a table on standard error. It needs root.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/template"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// A rig has the product, and beside it a bare host with the same driver and image.
type rig struct {
	prefix      install.Prefix
	dir, driver string
	lab         *lab.Lab
	dev         *lab.Dev
	client      *firebreak.Client
	bare        *machine.Host
	rounds      int
	// profiles is where those of the proxy's measures go, if anywhere.
	profiles string
	// pairs are kept from the runs that two measures share.
	pairs map[string][2]figure
	// neighbour is the lab host that two other measures share.
	neighbour *lab.Node
}

const (
	engagement     = "bench"
	engagementFile = "name: " + engagement + "\nexpires: 2h\nallow_emulation: true\nscope: {include: [198.51.100.0/28]}"
)

var firstCommand = []string{"sh", "-c", "true"}

func main() {
	log.SetFlags(0)
	prefix := flag.String("prefix", ".", "the installation to measure")
	only := flag.String("only", "", `some measures, with commas between, or "others" for all that have no target`)
	driver := flag.String("driver", "auto", "the driver")
	rounds := flag.Int("rounds", 21, "samples of each; the slow ones take a quarter as many, and the slowest a seventh")
	profiles := flag.String("profiles", "", "a directory for profiles of the services, by measure")
	draw := flag.Bool("chart", false, "only draw the results on standard input, as SVG")
	flag.Parse()
	chosen, err := choose(*only)
	if *draw {
		var results []result
		if err = json.NewDecoder(os.Stdin).Decode(&results); err == nil {
			_, err = fmt.Print(chart(results))
		}
	} else if err == nil {
		err = run(os.Stdout, install.Prefix(*prefix), *driver, *rounds, chosen, *profiles)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer, prefix install.Prefix, driver string, rounds int, chosen []measure, profiles string) (err error) {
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
	dev, err := l.StartDev(ctx, prefix.Program(), dir, driver, profiling(profiles)...)
	if err != nil {
		return err
	}
	defer func() {
		if _ = dev.Stop(); profiles != "" { // The results are in by then.
			err = errors.Join(err, keepProfiles(dev, filepath.Join(profiles, "rest")))
		}
	}()
	r := &rig{prefix: prefix, dir: dir, driver: driver, lab: l, dev: dev, bare: bare, rounds: rounds, pairs: map[string][2]figure{}}
	if r.client, err = dev.Client(); err != nil {
		return err
	}
	defer r.client.Close()
	if _, err := r.client.CreateEngagement(ctx, "bench", engagementFile); err != nil {
		return err
	}

	log.Printf("%s %s", driver, bare.Info().Version)
	var results []result
	var failures []error
	for _, m := range chosen {
		if profiles != "" {
			r.profiles = filepath.Join(profiles, m.name)
		}
		began := time.Now()
		switch taken, err := m.take(r, ctx); {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, errAbsent):
			log.Printf("%-24s is left out: %v", m.name, err)
		case err != nil: // The rest are still worth having.
			failures = append(failures, fmt.Errorf("%s: %w", m.name, err))
			log.Print(failures[len(failures)-1])
		default:
			results = append(results, resultOf(m, taken, driver))
			log.Printf("%s  [%.0f s]", results[len(results)-1], time.Since(began).Seconds())
		}
	}
	return errors.Join(append(failures, json.NewEncoder(out).Encode(results))...)
}
