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

func on(host string) *firebreakv1.Placement {
	return &firebreakv1.Placement{Labels: map[string]string{"name": host}}
}

// onCluster makes a cluster with the engagement, whose hosts have the template from their start.
func (r *rig) onCluster(ctx context.Context, controls, hosts int, measure func(*lab.Lab, *lab.Cluster, *firebreak.Client) error) error {
	dir, err := os.MkdirTemp(r.dir, "cluster-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	l, err := lab.New()
	if err != nil {
		return err
	}
	defer l.Close()
	cluster, err := l.StartCluster(ctx, lab.ClusterOptions{Program: r.prefix.Program(), Dir: dir, Driver: r.driver, Controls: controls, Hosts: hosts, Env: profiling(r.profiles)})
	if err != nil {
		return err
	}
	defer cluster.Close()
	client, err := cluster.Client()
	if err != nil {
		return err
	}
	defer client.Close()
	if _, err := client.CreateEngagement(ctx, "bench", engagementFile); err != nil {
		return err
	}
	return errors.Join(measure(l, cluster, client), keepClusterProfiles(cluster, r.profiles))
}

// withCluster runs a measure on two hosts.
func (r *rig) withCluster(ctx context.Context, measure func(*lab.Cluster, *firebreak.Client) (figure, error)) (taken figure, err error) {
	err = r.onCluster(ctx, 1, 2, func(_ *lab.Lab, cluster *lab.Cluster, client *firebreak.Client) error {
		taken, err = measure(cluster, client)
		return err
	})
	return taken, err
}

// crossHostFork is one fork to its first command, on a host that has nothing of the parent's, beside
// one on the parent's own.
func (r *rig) crossHostFork(ctx context.Context) (figure, error) {
	return r.withCluster(ctx, func(_ *lab.Cluster, client *firebreak.Client) (figure, error) {
		to := func(host string) sample {
			return func() (float64, error) {
				parent, err := newParent(ctx, client, &firebreakv1.CreateSandboxRequest{Placement: on("host1")})
				if err != nil {
					return 0, err
				}
				took, err := timed(func() (func() error, error) {
					_, remove, err := forkAndRun(ctx, client, parent, 1, on(host))
					return remove, err
				})()
				return took, errors.Join(err, client.DeleteSandbox(ctx, parent))
			}
		}
		return compare(r.fewRounds(), to("host2"), to("host1"))
	})
}

// crossHostBytes is all that the other host's link receives for such a fork, with its headers and its
// other calls. It forks from a snapshot that is kept, so that the baseline can read the same one.
func (r *rig) crossHostBytes(ctx context.Context) (figure, error) {
	return r.withCluster(ctx, func(cluster *lab.Cluster, client *firebreak.Client) (figure, error) {
		source, target := cluster.Service(pki.NodeAgent, "host1"), cluster.Service(pki.NodeAgent, "host2").Machine
		var taken *firebreakv1.Snapshot
		return compare(r.fewRounds(), func() (float64, error) {
			parent, err := newParent(ctx, client, &firebreakv1.CreateSandboxRequest{Placement: on("host1")})
			if err == nil {
				taken, err = client.Snapshot(ctx, parent, "")
			}
			if err != nil {
				return 0, err
			}
			before, beforeErr := target.ReceivedBytes()
			child, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement, Snapshot: taken.GetId(), Placement: on("host2")})
			after, afterErr := target.ReceivedBytes()
			return float64(after-before) / 1024, errors.Join(err, beforeErr, afterErr, client.DeleteSandbox(ctx, child.GetId()), client.DeleteSandbox(ctx, parent))
		}, func() (float64, error) {
			size, err := compressedChanges(source, taken.GetId())
			return float64(size) / 1024, errors.Join(err, client.DeleteSnapshot(ctx, taken.GetId()))
		})
	})
}

// compressedChanges is the size of those as one stream, at the level that hosts use.
func compressedChanges(host *lab.Service, id string) (int, error) {
	var compressed bytes.Buffer
	stream, err := zstd.NewWriter(&compressed, zstd.WithEncoderLevel(snapshot.Level))
	if err == nil {
		err = errors.Join(writeChanges(stream, host, id), stream.Close())
	}
	return compressed.Len(), err
}

// writeChanges writes the pages of a snapshot's memory and disk that differ from its template's.
func writeChanges(to io.Writer, host *lab.Service, id string) error {
	dir := filepath.Join(host.Config.Dir, "snapshots")
	templates, _ := filepath.Glob(filepath.Join(dir, "template-*"))
	if len(templates) != 1 {
		return fmt.Errorf("expected one template, and found %v", templates)
	}
	for _, name := range []string{vmm.MemoryFile, snapshot.DiskFile} {
		if err := copyChanges(to, filepath.Join(dir, id, name), filepath.Join(templates[0], name)); err != nil {
			return err
		}
	}
	return nil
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
