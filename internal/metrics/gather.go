package metrics

import (
	"cmp"
	"errors"
	"net/http"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/firebreak-dev/firebreak/internal/pki"
)

// Version is the release. A build sets it by -ldflags -X; otherwise it is what Go knows of the module.
var Version string

const (
	maxScrapes    = 4
	scrapeTimeout = 10 * time.Second
)

var (
	declared = map[pki.Role][]prometheus.Collector{}
	started  = time.Now()

	mu    sync.Mutex
	hooks = map[*func()]bool{}
)

func declare(in roles, c prometheus.Collector) {
	for _, role := range in {
		declared[role] = append(declared[role], c)
	}
}

// BeforeScrape has set called before each scrape, until stop is. It is for gauges that nothing keeps up to date.
func BeforeScrape(set func()) (stop func()) {
	mu.Lock()
	defer mu.Unlock()
	hooks[&set] = true
	return func() {
		mu.Lock()
		defer mu.Unlock()
		delete(hooks, &set)
	}
}

// Gatherer returns what a service serves.
func Gatherer(role pki.Role) prometheus.Gatherer {
	registry := prometheus.NewRegistry()
	registry.MustRegister(declared[role]...)
	registry.MustRegister(ofProcess(role)...)
	gatherers := prometheus.Gatherers{registry}
	if role == pki.Etcd {
		gatherers = append(gatherers, prometheus.GathererFunc(ofEtcd))
	}
	return prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		mu.Lock()
		defer mu.Unlock()
		for set := range hooks {
			(*set)()
		}
		return gatherers.Gather()
	})
}

// Handler serves that to Prometheus.
func Handler(role pki.Role) http.Handler {
	return promhttp.HandlerFor(Gatherer(role), promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, Timeout: scrapeTimeout})
}

// ofProcess does without Prometheus's own collector, which needs /proc.
func ofProcess(role pki.Role) []prometheus.Collector {
	version := Version
	if build, ok := debug.ReadBuildInfo(); ok {
		version = cmp.Or(version, build.Main.Version)
	}
	return []prometheus.Collector{
		collectors.NewGoCollector(),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Namespace: namespace, Name: "build_info", Help: "1, with the service's role and build.",
			ConstLabels: prometheus.Labels{"role": string(role), "version": cmp.Or(version, "unknown"), "go_version": runtime.Version()},
		}, func() float64 { return 1 }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "process_start_time_seconds", Help: "When the process started."},
			func() float64 { return float64(started.Unix()) }),
		prometheus.NewCounterFunc(prometheus.CounterOpts{Name: "process_cpu_seconds_total", Help: "The processor time that it has used."}, func() float64 {
			var usage syscall.Rusage
			_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It cannot fail for ourselves.
			return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
		}),
	}
}

const etcdHasLeader = "etcd_server_has_leader"

// etcdsOwn are the metrics of etcd's server that a member passes on. None has a label.
var etcdsOwn = []string{
	etcdHasLeader, "etcd_server_is_leader", "etcd_server_leader_changes_seen_total", "etcd_server_proposals_failed_total",
	"etcd_server_quota_backend_bytes", "etcd_mvcc_db_total_size_in_bytes", "etcd_mvcc_db_total_size_in_use_in_bytes",
	"etcd_disk_wal_fsync_duration_seconds", "etcd_disk_backend_commit_duration_seconds",
}

func ofEtcd() ([]*dto.MetricFamily, error) {
	families, err := prometheus.DefaultGatherer.Gather()
	return slices.DeleteFunc(families, func(f *dto.MetricFamily) bool { return !slices.Contains(etcdsOwn, f.GetName()) }), err
}

// EtcdHasLeader returns nil if the member of etcd in this process says that it has a leader.
func EtcdHasLeader() error {
	families, err := ofEtcd()
	for _, f := range families {
		if f.GetName() == etcdHasLeader && f.GetMetric()[0].GetGauge().GetValue() == 1 {
			return nil
		}
	}
	return cmp.Or(err, errors.New("this member has no leader"))
}
