package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/zstd"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

var (
	host1 = map[string]string{"name": "host1"}
	host2 = map[string]string{"name": "host2"}
)

// withCluster runs a measure on two hosts, which have the template from their start.
func (r *rig) withCluster(ctx context.Context, measure func(*lab.Cluster, *firebreak.Client) (figure, error)) (figure, error) {
	dir, err := os.MkdirTemp(r.dir, "cluster-")
	if err != nil {
		return figure{}, err
	}
	l, err := lab.New()
	if err != nil {
		return figure{}, err
	}
	defer l.Close()
	cluster, err := l.StartCluster(ctx, lab.ClusterOptions{Program: r.prefix.Program(), Dir: dir, Driver: r.driver, Controls: 1, Hosts: 2})
	if err != nil {
		return figure{}, err
	}
	defer cluster.Close()
	client, err := cluster.Client()
	if err != nil {
		return figure{}, err
	}
	defer client.Close()
	if _, err := client.CreateEngagement(ctx, "bench", engagementFile); err != nil {
		return figure{}, err
	}
	defer client.CloseEngagement(ctx, engagement) //nolint:errcheck // Closing the cluster ends its VMs too.
	return measure(cluster, client)
}

// crossHostFork is one fork to its first command, on a host that has nothing of the parent's, beside
// one on the parent's own.
func (r *rig) crossHostFork(ctx context.Context) (figure, error) {
	return r.withCluster(ctx, func(_ *lab.Cluster, client *firebreak.Client) (figure, error) {
		to := func(host map[string]string) sample {
			return func() (float64, error) {
				parent, err := newParent(ctx, client, &firebreakv1.CreateSandboxRequest{Placement: &firebreakv1.Placement{Labels: host1}})
				if err != nil {
					return 0, err
				}
				took, err := timed(func() (func() error, error) {
					_, remove, err := forkAndRun(ctx, client, parent, 1, host)
					return remove, err
				})()
				return took, errors.Join(err, client.DeleteSandbox(ctx, parent))
			}
		}
		return compare(r.fewRounds(), to(host2), to(host1))
	})
}

// crossHostBytes is all that the other host's link receives for such a fork, with its headers and its
// other calls. It forks from a snapshot that is kept, so that the baseline can read the same one.
func (r *rig) crossHostBytes(ctx context.Context) (figure, error) {
	return r.withCluster(ctx, func(cluster *lab.Cluster, client *firebreak.Client) (figure, error) {
		source, target := cluster.Service(pki.NodeAgent, "host1"), cluster.Service(pki.NodeAgent, "host2").Machine
		var taken *firebreakv1.Snapshot
		return compare(r.fewRounds(), func() (float64, error) {
			parent, err := newParent(ctx, client, &firebreakv1.CreateSandboxRequest{Placement: &firebreakv1.Placement{Labels: host1}})
			if err == nil {
				taken, err = client.Snapshot(ctx, parent, "")
			}
			if err != nil {
				return 0, err
			}
			before, beforeErr := target.ReceivedBytes()
			child, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement, Snapshot: taken.GetId(), Placement: &firebreakv1.Placement{Labels: host2}})
			after, afterErr := target.ReceivedBytes()
			return float64(after-before) / 1024, errors.Join(err, beforeErr, afterErr, client.DeleteSandbox(ctx, child.GetId()), client.DeleteSandbox(ctx, parent))
		}, func() (float64, error) {
			dir := filepath.Join(source.Config.Dir, "snapshots")
			templates, _ := filepath.Glob(filepath.Join(dir, "template-*"))
			if len(templates) != 1 {
				return 0, fmt.Errorf("expected one template, and found %v", templates)
			}
			size, err := compressedChanges(filepath.Join(dir, taken.GetId()), templates[0])
			return float64(size) / 1024, errors.Join(err, client.DeleteSnapshot(ctx, taken.GetId()))
		})
	})
}

// compressedChanges compares memory and disk page by page, and compresses those that differ as one
// stream, at the level that hosts use.
func compressedChanges(dir, base string) (int, error) {
	var compressed bytes.Buffer
	stream, err := zstd.NewWriter(&compressed, zstd.WithEncoderLevel(snapshot.Level))
	if err != nil {
		return 0, err
	}
	for _, name := range []string{vmm.MemoryFile, snapshot.DiskFile} {
		if err := copyChanges(stream, filepath.Join(dir, name), filepath.Join(base, name)); err != nil {
			return 0, err
		}
	}
	err = stream.Close()
	return compressed.Len(), err
}

func copyChanges(to io.Writer, path, basePath string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	base, err := os.Open(basePath)
	if err != nil {
		return err
	}
	defer base.Close()
	extents, err := disk.Extents(file)
	page, old := make([]byte, 4096), make([]byte, 4096)
	for _, e := range extents {
		for offset := e.Start; offset < e.End && err == nil; offset += int64(len(page)) {
			_, pageErr := file.ReadAt(page, offset)
			_, oldErr := base.ReadAt(old, offset)
			if err = errors.Join(pageErr, oldErr); err == nil && !bytes.Equal(page, old) {
				_, err = to.Write(page)
			}
		}
	}
	return err
}
