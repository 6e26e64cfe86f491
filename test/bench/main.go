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
	"strings"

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
	prefix      install.Prefix
	dir, driver string
	lab         *lab.Lab
	dev         *lab.Dev
	client      *firebreak.Client
	bare        *machine.Host
	rounds      int
	// profiles is where those of the proxy's measures go, if anywhere.
	profiles string
	// timelineFigures are kept from the one long run that two measures share.
	timelineFigures *[2]figure
	// neighbour is the lab host that two other measures share.
	neighbour *lab.Node
}

const (
	engagement     = "bench"
	engagementFile = "name: " + engagement + "\nexpires: 2h\nallow_emulation: true\nscope: {include: [198.51.100.0/28]}"
)

var firstCommand = []string{"sh", "-c", "true"}

// A figure is a measure and its baseline.
type figure struct{ value, baseline float64 }

var measures = map[string]struct {
	unit string
	take func(*rig, context.Context) (figure, error)
}{
	"create":           {"ms", (*rig).create},
	"exec":             {"ms", (*rig).exec},
	"fork":             {"ms", (*rig).fork},
	"fork-pause":       {"ms", (*rig).pause},
	"fork-memory":      {"MiB", (*rig).idleMemory},
	"cross-host-fork":  {"ms", (*rig).crossHostFork},
	"cross-host-bytes": {"KiB", (*rig).crossHostBytes},
	"kill":             {"ms", (*rig).kill},
	"replica-reset":    {"ms", (*rig).reset},

	"requests":           {"1/s", againstNginx(wrk("http", requestsSample))},
	"requests-tls":       {"1/s", againstNginx(wrk("https", requestsSample))},
	"connections":        {"1/s", againstNginx(wrk("http", connectionsSample, "-H", "Connection: close"))},
	"connections-hangup": {"1/s", againstNginx(hangUps)},
	"upload":             {"Mbit/s", throughput(upload, "http")},
	"upload-tls":         {"Mbit/s", throughput(upload, "https")},
	"download":           {"Mbit/s", throughput(download, "http")},
	"download-tls":       {"Mbit/s", throughput(download, "https")},
	"body-memory":        {"MiB", onCourse(bodyMemory)},

	"neighbour-create":            {"ms", besideAFlood("create", floodQuota, createLatency)},
	"neighbour-request":           {"ms", besideAFlood("request", floodQuota, requestLatency)},
	"neighbour-create-unlimited":  {"ms", besideAFlood("create-unlimited", nil, createLatency)},
	"neighbour-request-unlimited": {"ms", besideAFlood("request-unlimited", nil, requestLatency)},

	"ingest":          {"1/s", (*rig).ingest},
	"timeline":        {"ms", (*rig).timeline},
	"timeline-memory": {"MiB", (*rig).timelineMemory},

	"messages":         {"1/s", against((*rig).onBoard, (*rig).postRate)},
	"messages-memory":  {"MiB", against((*rig).onBoard, (*rig).postMemory)},
	"callbacks":        {"1/s", against((*rig).onCallbacks, (*rig).postRate)},
	"callbacks-memory": {"MiB", against((*rig).onCallbacks, (*rig).postMemory)},
}

func main() {
	log.SetFlags(0)
	prefix := flag.String("prefix", ".", "the installation to measure")
	only := flag.String("only", "", "one measure, or several with commas between")
	driver := flag.String("driver", "auto", "the driver")
	rounds := flag.Int("rounds", 31, "samples of each; the slow ones take a quarter as many")
	profiles := flag.String("profiles", "", "a directory for profiles of the services: of each of the proxy's measures, and of the rest together")
	flag.Parse()
	names := slices.Sorted(maps.Keys(measures))
	if *only != "" {
		for name := range strings.SplitSeq(*only, ",") {
			if measures[name].take == nil {
				log.Fatalf("unknown measure %q; there are %v", name, names)
			}
		}
		names = strings.Split(*only, ",")
	}
	if err := run(install.Prefix(*prefix), *driver, *rounds, names, *profiles); err != nil {
		log.Fatal(err)
	}
}

func run(prefix install.Prefix, driver string, rounds int, names []string, profiles string) (err error) {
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
	r := &rig{prefix: prefix, dir: dir, driver: driver, lab: l, dev: dev, bare: bare, rounds: rounds}
	if r.client, err = dev.Client(); err != nil {
		return err
	}
	defer r.client.Close()
	if _, err := r.client.CreateEngagement(ctx, "bench", engagementFile); err != nil {
		return err
	}

	log.Printf("%s %s", driver, bare.Info().Version)
	var results []result
	for _, name := range names {
		if profiles != "" {
			r.profiles = filepath.Join(profiles, name)
		}
		taken, err := measures[name].take(r, ctx)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		got := result{name, measures[name].unit, taken.value, taken.baseline}
		log.Printf("%-18s %8.1f %-6s  baseline %8.1f  %.2f times", name, got.Value, got.Unit, got.Baseline, got.Value/got.Baseline)
		results = append(results, got)
	}
	return json.NewEncoder(os.Stdout).Encode(results)
}
