package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/zstd"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

const (
	fanOutChildren = 48
	// heavyWork changes 256 MiB of memory, none of which repeats or compresses.
	heavyWork = `mount -o remount,size=300m /dev/shm && head -c 256M /dev/urandom >/dev/shm/heavy`
)

// fanOut is one fork over three hosts, until every child has run a command. The baseline is the same on the parent's host alone,
// and then a copy of the changed bytes to another.
func (r *rig) fanOut(ctx context.Context) (taken figure, err error) {
	err = r.onCluster(ctx, 1, 3, func(_ *lab.Lab, cluster *lab.Cluster, client *firebreak.Client) error {
		parent, err := newParent(ctx, client, &firebreakv1.CreateSandboxRequest{})
		if err == nil {
			err = runIn(ctx, client, parent, "sh", "-c", heavyWork)
		}
		if err != nil {
			return err
		}
		home, changes, err := saveChanges(ctx, cluster, client, parent)
		if err != nil {
			return err
		}
		fork := func(placement *firebreakv1.Placement) sample {
			return timed(func() (func() error, error) {
				_, remove, err := forkAndRun(ctx, client, parent, fanOutChildren, placement)
				return remove, err
			})
		}
		other := cluster.Machines[len(cluster.Machines)-1]
		if other == home {
			other = cluster.Machines[len(cluster.Machines)-2]
		}
		taken, err = alternate(r.fewestRounds(), fork(&firebreakv1.Placement{Strategy: firebreakv1.Strategy_STRATEGY_SPREAD}), func() (float64, error) {
			forking, forkErr := fork(on(home.Name))()
			copying, err := timed(func() (func() error, error) { return nil, plainCopy(ctx, changes, home, other) })()
			return forking + copying, errors.Join(forkErr, err)
		})
		return err
	})
	return taken, err
}

// saveChanges writes to a file what a sandbox has that its template lacks, and returns its host too.
func saveChanges(ctx context.Context, cluster *lab.Cluster, client *firebreak.Client, sandbox string) (*lab.Machine, string, error) {
	taken, err := client.Snapshot(ctx, sandbox, "")
	if err != nil {
		return nil, "", err
	}
	host := cluster.Service(pki.NodeAgent, taken.GetNodes()[0])
	file, err := os.Create(filepath.Join(host.Machine.Dir, "changes"))
	if err != nil {
		return nil, "", err
	}
	return host.Machine, file.Name(), errors.Join(writeChanges(file, host, taken.GetId()), file.Close(), client.DeleteSnapshot(ctx, taken.GetId()))
}

// plainCopy sends a file as one Zstandard stream on one TCP connection, with no TLS and no hashes.
func plainCopy(ctx context.Context, path string, from, to *lab.Machine) error {
	listener, err := to.Listen(to.Addr + ":0")
	if err != nil {
		return err
	}
	defer listener.Close()
	received := make(chan error, 1)
	go func() { received <- receiveFile(listener, filepath.Join(to.Dir, "changes")) }()
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	conn, err := from.Dial(ctx, listener.Addr().String())
	if err != nil {
		return err
	}
	stream, err := zstd.NewWriter(conn, zstd.WithEncoderLevel(snapshot.Level))
	if err == nil {
		_, err = io.Copy(stream, file)
		err = errors.Join(err, stream.Close())
	}
	return errors.Join(err, conn.Close(), <-received)
}

func receiveFile(listener net.Listener, path string) error {
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	defer conn.Close()
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	stream, err := zstd.NewReader(conn)
	if err != nil {
		return errors.Join(err, file.Close())
	}
	defer stream.Close()
	size, err := io.Copy(file, stream)
	if err == nil && size < 256<<20 {
		err = fmt.Errorf("only %d bytes had changed", size)
	}
	return errors.Join(err, file.Close())
}
