package test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// These helpers start clusters, break them, and look at them from outside.

func (w *world) startCluster(controls, hosts int, configure func(*lab.Service)) (err error) {
	w.cluster, err = w.StartCluster(context.Background(), lab.ClusterOptions{
		Program: testenv.Prefix().Program(), Dir: w.dir, Driver: testenv.Driver(), Controls: controls, Hosts: hosts,
		Env: []string{fault.Variable + "=1"}, Configure: configure,
	})
	if err != nil {
		return err
	}
	w.access = &w.cluster.Access
	w.Client, err = w.access.Client()
	return err
}

func sharedCluster(controls, hosts int) func(*testing.T) *world {
	build := sync.OnceValues(func() (*world, error) {
		w, err := buildWorld()
		if err != nil {
			return nil, err
		}
		cleanUps = append(cleanUps, w.remove)
		return w, w.startCluster(controls, hosts, nil)
	})
	return func(t *testing.T) *world {
		t.Helper()
		testenv.NeedRoot(t)
		w, err := build()
		check(t, err)
		w.logOnFailure(t)
		return w
	}
}

var (
	// threeHosts has three members of etcd and two schedulers too. A test that breaks it mends it.
	threeHosts = sharedCluster(3, 3)
	// twoHosts is small enough to run on Firecracker inside an emulated host.
	twoHosts = sharedCluster(1, 2)
)

func on(host string) *firebreakv1.Placement {
	return &firebreakv1.Placement{Labels: map[string]string{"name": host}}
}

var spread = &firebreakv1.Placement{Strategy: firebreakv1.Strategy_STRATEGY_SPREAD}

// createOn starts a sandbox on a host without tying it or its children to that host.
func (w *world) createOn(t *testing.T, host string, req *firebreakv1.CreateSandboxRequest) guest {
	t.Helper()
	for node, err := range w.ListNodes(t.Context()) {
		if check(t, err); node.GetName() != host && !node.GetCordoned() {
			w.cordon(t, node.GetName(), true)
			defer w.cordon(t, node.GetName(), false)
		}
	}
	if !req.GetPersistent() && req.GetTtl() == nil {
		req.Ttl = durationpb.New(time.Hour)
	}
	return w.create(t, req)
}

func (g guest) forkTo(placement *firebreakv1.Placement, count uint32) []guest {
	g.t.Helper()
	req := forkOf(g.GetId(), count)
	req.Placement = placement
	return g.w.fork(g.t, req)
}

func (w *world) cordon(t *testing.T, host string, cordoned bool) {
	t.Helper()
	_, err := w.Cluster.CordonNode(context.Background(), &firebreakv1.CordonNodeRequest{Name: host, Cordoned: cordoned})
	check(t, err)
}

func (w *world) node(t *testing.T, name string) *firebreakv1.Node {
	t.Helper()
	for node, err := range w.ListNodes(t.Context()) {
		if check(t, err); node.GetName() == name {
			return node
		}
	}
	return nil
}

func (w *world) servicesIn(role pki.Role) []*lab.Service {
	return slices.DeleteFunc(slices.Clone(w.cluster.Services), func(s *lab.Service) bool { return s.Role != role })
}

// revive starts services together, and waits until the API answers again.
func (w *world) revive(t *testing.T, services ...*lab.Service) {
	t.Helper()
	var starting errgroup.Group
	for _, s := range services {
		starting.Go(func() (err error) {
			for range 3 { // As its supervisor would: one that cannot reach etcd in time exits.
				if err = s.Start(context.Background()); err == nil {
					break
				}
			}
			return err
		})
	}
	check(t, starting.Wait())
	eventually(t, func() error {
		_, err := w.Cluster.ListNodes(context.Background(), &firebreakv1.ListNodesRequest{})
		return err
	})
}

// reconfigure restarts services with a change, until the test ends.
func (w *world) reconfigure(t *testing.T, change func(*service.Config), services ...*lab.Service) {
	t.Helper()
	var old []service.Config
	for _, s := range services {
		old = append(old, s.Config)
		s.Stop()
		change(&s.Config)
	}
	t.Cleanup(func() {
		for i, s := range services {
			s.Stop()
			s.Config = old[i]
		}
		w.revive(t, services...)
	})
	w.revive(t, services...)
}

// through returns the same world, seen by a client that tries the schedulers in this order.
func (w *world) through(t *testing.T, schedulers ...*lab.Service) *world {
	t.Helper()
	config, err := w.access.Config()
	check(t, err)
	var addresses []string
	for _, s := range schedulers {
		addresses = append(addresses, s.Config.Listen)
	}
	config.Address = strings.Join(addresses, ",")
	other := *w
	other.Client, err = firebreak.Connect(config)
	check(t, err)
	t.Cleanup(func() { other.Client.Close() })
	return &other
}

func (w *world) dialService(t *testing.T, s *lab.Service, config *tls.Config) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient("passthrough:///"+s.Config.Listen, grpc.WithContextDialer(w.Host.Dial), grpc.WithTransportCredentials(credentials.NewTLS(config)))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func credentialsOf(t *testing.T, s *lab.Service) *pki.Credentials {
	t.Helper()
	creds, err := pki.Load(s.Config.Dir)
	check(t, err)
	return creds
}

// stored returns the keys and values in one of etcd's tables, or with "" in all, oldest first.
func (w *world) stored(t *testing.T, table string) (pairs [][2]string) {
	t.Helper()
	member := w.servicesIn(pki.Etcd)[0]
	conn := w.dialService(t, member, credentialsOf(t, member).Client(pki.Etcd))
	defer conn.Close()
	var reply *etcdserverpb.RangeResponse
	eventually(t, func() (err error) {
		reply, err = etcdserverpb.NewKVClient(conn).Range(t.Context(), &etcdserverpb.RangeRequest{
			Key: []byte(path.Join("/firebreak", table) + "/"), RangeEnd: []byte(path.Join("/firebreak", table) + "0"),
			SortOrder: etcdserverpb.RangeRequest_ASCEND, SortTarget: etcdserverpb.RangeRequest_CREATE,
		})
		return err
	})
	for _, kv := range reply.GetKvs() {
		pairs = append(pairs, [2]string{string(kv.Key), string(kv.Value)})
	}
	return pairs
}

// vmms returns every VM's process in the cluster, by the VM's name.
func (w *world) vmms() map[string]int {
	all := map[string]int{}
	for _, m := range w.cluster.Machines {
		maps.Copy(all, lab.VMMs(m.Dir))
	}
	return all
}

// clusterFootprint lists all that sandboxes and snapshots could leave behind, on any host and in etcd.
func (w *world) clusterFootprint(t *testing.T) []string {
	t.Helper()
	var found []string
	// By their users, and not by how a nodeagent finds them.
	statuses, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, path := range statuses {
		text, _ := os.ReadFile(path)
		if match := regexp.MustCompile(`(?s)State:\t[^Z].*\nUid:\t(\d+)`).FindSubmatch(text); match != nil {
			uid, _ := strconv.Atoi(string(match[1]))
			for _, s := range w.servicesIn(pki.NodeAgent) {
				if first := s.Config.NodeAgent.FirstUID; uid >= first && uid < first+4096 {
					found = append(found, "process "+filepath.Dir(path))
				}
			}
		}
	}
	for _, s := range slices.Concat(w.servicesIn(pki.NodeAgent), w.servicesIn(pki.Proxy)) {
		fds, _ := filepath.Glob(proc(s.PID()) + "/fd/*")
		for _, fd := range fds {
			if target, _ := os.Readlink(fd); strings.HasPrefix(target, "net:") || strings.Contains(target, "/vms/") || strings.Contains(target, "/snapshots/") {
				found = append(found, fmt.Sprint(s, " holds ", target))
			}
		}
		mounts, _ := os.ReadFile(proc(s.PID()) + "/mountinfo")
		if s.Role == pki.NodeAgent {
			found = append(found, fmt.Sprint(s, " has mounts in its directory: ", strings.Count(string(mounts), s.Config.Dir)))
		}
		for _, dir := range []string{"vms", "snapshots"} {
			_ = filepath.WalkDir(filepath.Join(s.Config.Dir, dir), func(path string, _ fs.DirEntry, _ error) error {
				if !strings.Contains(path, "/output/") { // A running sandbox's commands.
					found = append(found, "file "+path)
				}
				return nil
			})
		}
	}
	for _, table := range []string{"sandboxes", "claims", "snapshots", "snapshot-names", "exits", "builds", "images", "image-bakes", "branches", "routes", "sets"} {
		for _, pair := range w.stored(t, table) {
			found = append(found, "key "+pair[0])
		}
	}
	return found
}

func (w *world) nothingNewInCluster(t *testing.T, before []string) {
	t.Helper()
	eventually(t, func() error {
		if extra := slices.DeleteFunc(w.clusterFootprint(t), func(item string) bool { return slices.Contains(before, item) }); len(extra) > 0 {
			return fmt.Errorf("left behind: %q", extra)
		}
		return nil
	})
}

// A point is where a service has been asked to stop and wait.
type point struct {
	t     *testing.T
	files []string
}

// arm has the first of the services with these directories that reaches a named point wait there.
func arm(t *testing.T, name string, dirs ...string) point {
	t.Helper()
	p := point{t: t}
	for _, dir := range dirs {
		dir = filepath.Join(dir, fault.Dir)
		p.files = append(p.files, filepath.Join(dir, name))
		check(t, errors.Join(os.MkdirAll(dir, 0o777), os.Chmod(dir, 0o777), os.WriteFile(filepath.Join(dir, name), nil, 0o644)))
	}
	t.Cleanup(p.release)
	return p
}

func armIn(t *testing.T, name string, services ...*lab.Service) point {
	t.Helper()
	var dirs []string
	for _, s := range services {
		dirs = append(dirs, s.Config.Dir)
	}
	return arm(t, name, dirs...)
}

// crashIn runs a command, kills a service when that reaches a point, and starts it again.
func (w *world) crashIn(t *testing.T, s *lab.Service, point string, args ...string) {
	t.Helper()
	p := armIn(t, point, s)
	cmd := w.access.Command(t.Context(), args...)
	check(t, w.Host.Do(cmd.Start))
	p.await()
	s.Kill()
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
	p.release()
	w.revive(t, s)
}

func (p point) await() {
	p.t.Helper()
	eventually(p.t, func() (err error) {
		for _, file := range p.files {
			if _, err = os.Stat(file + fault.Reached); err == nil {
				break
			}
		}
		return err
	})
}

func (p point) release() {
	for _, file := range p.files {
		_ = os.Remove(file)
		_ = os.Remove(file + fault.Reached)
	}
}
