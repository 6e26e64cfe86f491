package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	largeFleet, smallFleet, sandboxesAHost = 1000, 100, 100
	placementsTarget                       = 500
	placementsSample, placers              = 2000, 64
)

// A fleet is a real scheduler and etcd, with simulated hosts. Each has a lease, a record and a connection from the scheduler of its own,
// and says at once that it has started any VM. It does not check its VMs against etcd, as a real one does each second.
type fleet struct {
	cluster *lab.Cluster
	client  *firebreak.Client
}

type simulatedHost struct {
	meshv1.UnimplementedNodeServiceServer
}

func (simulatedHost) CreateVM(_ context.Context, req *meshv1.CreateVMRequest) (*meshv1.CreateVMResponse, error) {
	return &meshv1.CreateVMResponse{ExpireTime: timestamppb.New(time.Now().Add(req.GetClaim().GetStart().GetTtl().AsDuration()))}, nil
}

func (simulatedHost) DeleteVMs(context.Context, *meshv1.DeleteVMsRequest) (*meshv1.DeleteVMsResponse, error) {
	return &meshv1.DeleteVMsResponse{}, nil
}

// placements is how many creates a second a large fleet takes, and the processor time that each costs its scheduler and etcd, beside
// that in a fleet of a tenth of the size. The time includes all else that those two do meanwhile.
func (r *rig) placements(ctx context.Context) (both [2]figure, err error) {
	both[0].baselines = []float64{placementsTarget}
	err = r.withFleet(ctx, largeFleet, func(large *fleet) error {
		return r.withFleet(ctx, smallFleet, func(small *fleet) (err error) {
			both[1], err = alternate(r.fewRounds(), func() (float64, error) {
				rate, cost, err := large.sample(ctx)
				both[0].values = append(both[0].values, rate)
				return cost, err
			}, func() (float64, error) {
				_, cost, err := small.sample(ctx)
				return cost, err
			})
			return err
		})
	})
	return both, err
}

func (r *rig) withFleet(ctx context.Context, hosts int, measure func(*fleet) error) error {
	return r.onCluster(ctx, 1, 0, func(_ *lab.Lab, cluster *lab.Cluster, client *firebreak.Client) error {
		f := &fleet{cluster, client}
		serving, stop := context.WithCancel(ctx)
		defer stop()
		if err := f.addHosts(serving, hosts); err != nil {
			return err
		}
		began := time.Now()
		if _, err := f.create(ctx, hosts*sandboxesAHost, &firebreakv1.Placement{Strategy: firebreakv1.Strategy_STRATEGY_SPREAD}); err != nil {
			return err
		}
		memory, memoryErr := privateMemory(cluster.Service(pki.Scheduler, "control1").PID())
		file, err := os.Stat(filepath.Join(cluster.Service(pki.Etcd, "control1").Config.Dir, "data", "member", "snap", "db"))
		if err = errors.Join(err, memoryErr); err != nil {
			return err
		}
		log.Printf("  %d hosts were given %d sandboxes in %.0f s; the scheduler has %.0f MiB, and etcd's file %d MiB",
			hosts, hosts*sandboxesAHost, time.Since(began).Seconds(), memory, file.Size()>>20)
		return measure(f)
	})
}

// addHosts keeps them up until ctx ends.
func (f *fleet) addHosts(ctx context.Context, count int) error {
	machine, err := f.cluster.AddMachine("simulated")
	authority, authorityErr := pki.LoadAuthority(filepath.Join(f.cluster.DataDir, pki.AuthorityFile))
	if err = errors.Join(err, authorityErr); err != nil {
		return err
	}
	if err := authority.Issue(machine.Dir, pki.Identity{Role: pki.NodeAgent, Instance: machine.Name}); err != nil {
		return err
	}
	credentials, err := pki.Load(machine.Dir)
	address := machine.Addr + ":7445"
	listener, listenErr := machine.Listen(address)
	if err = errors.Join(err, listenErr); err != nil {
		return err
	}
	server := rpc.NewMeshServer(credentials)
	meshv1.RegisterNodeServiceServer(server, simulatedHost{})
	go rpc.Serve(ctx, server, listener) //nolint:errcheck // Creates would fail.
	store, err := state.Open(ctx, []string{f.cluster.Service(pki.Etcd, "control1").Config.Listen}, credentials, grpc.WithContextDialer(machine.Dial))
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { store.Close() })
	return inParallel(count, func(i int) error {
		node := &meshv1.NodeRecord{
			Name: fmt.Sprint("host", i), Address: address, Driver: "simulated", Isolation: firebreakv1.Isolation_ISOLATION_KVM, LostAfter: durationpb.New(time.Minute),
			MaxSandboxes: 2 * sandboxesAHost, MaxMemoryMib: 1 << 20, LargestMemoryMib: 1 << 18,
		}
		session, err := concurrency.NewSession(store.Client, concurrency.WithTTL(15))
		if err != nil {
			return err
		}
		return store.Transact(ctx, func(tx *state.Tx) error {
			store.Hosts.Write(tx, state.Key{node.GetName()}, &meshv1.HostRecord{Node: node})
			store.Nodes.Write(tx, state.Key{node.GetName()}, node, clientv3.WithLease(session.Lease()))
			return nil
		})
	})
}

// each calls do for each number below n, as so many clients would.
func each(n int, do func(int) error) error {
	var next atomic.Int64
	var group errgroup.Group
	for range placers {
		group.Go(func() (err error) {
			for i := next.Add(1) - 1; i < int64(n) && err == nil; i = next.Add(1) - 1 {
				err = do(int(i))
			}
			return err
		})
	}
	return group.Wait()
}

// create makes each by a call of its own.
func (f *fleet) create(ctx context.Context, n int, placement *firebreakv1.Placement) ([]string, error) {
	made := make([]string, n)
	return made, each(n, func(i int) error {
		sandbox, err := f.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement, Ttl: durationpb.New(time.Hour), Placement: placement})
		made[i] = sandbox.GetId()
		return err
	})
}

// sample leaves the fleet as large as it was. cost is in milliseconds.
func (f *fleet) sample(ctx context.Context) (rate, cost float64, err error) {
	before, beforeErr := f.processorTime()
	began := time.Now()
	made, err := f.create(ctx, placementsSample, nil)
	rate = placementsSample / time.Since(began).Seconds()
	after, afterErr := f.processorTime()
	if err = errors.Join(err, beforeErr, afterErr); err != nil {
		return 0, 0, err
	}
	return rate, float64((after - before).Milliseconds()) / placementsSample, each(len(made), func(i int) error { return f.client.DeleteSandbox(ctx, made[i]) })
}

func (f *fleet) processorTime() (total time.Duration, err error) {
	const userField, systemField, tick = 11, 12, 10 * time.Millisecond // Counted from the state, which follows the name.
	for _, role := range []pki.Role{pki.Scheduler, pki.Etcd} {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", f.cluster.Service(role, "control1").PID()))
		if err != nil {
			return 0, err
		}
		for _, field := range strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))[userField : systemField+1] {
			ticks, _ := strconv.Atoi(field)
			total += time.Duration(ticks) * tick
		}
	}
	return total, nil
}
