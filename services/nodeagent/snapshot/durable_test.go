package snapshot

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// made commits a snapshot with 5 MiB of memory, in which noise follows that of its base.
func (h *host) made(t *testing.T, m *meshv1.Manifest, base *Snapshot, image string) *Snapshot {
	m.Id, m.Compatibility = ids.New("snap"), "some"
	memory := noise(uint64(len(m.GetTenant())), 5<<20)
	if base != nil {
		if m.Base = base.Ref; !base.IsImage() {
			memory = slices.Concat(contentsOf(t, base, vmm.MemoryFile)[:2<<20], noise(99, 3<<20))
		}
	}
	draft, err := h.NewDraft(m)
	check(t, err)
	defer draft.Discard()
	for name, data := range map[string][]byte{vmm.MemoryFile: memory, vmm.StateFile: []byte(m.GetId())} {
		check(t, errors.Join(os.WriteFile(draft.Path(name), data, 0o600), draft.Describe(name)))
	}
	if image != "" {
		check(t, disk.Share(draft.Path(ImageFile), image))
	}
	n, err := draft.Commit(false)
	check(t, err)
	return n
}

// onImage returns the snapshot of a VM that was restored from a built image's template, or else was booted.
func (h *host) onImage(t *testing.T, tenant string, image *Snapshot, restored bool) *Snapshot {
	var template *Snapshot
	digest := image.Manifest.GetImage()
	if restored {
		template = h.made(t, &meshv1.Manifest{ImageTenant: image.Manifest.GetImageTenant(), Image: digest}, image, image.Path(ImageFile))
	}
	return h.made(t, &meshv1.Manifest{Tenant: tenant, Engagement: "e", Image: digest}, template, image.Path(ImageFile))
}

// onOwnImage returns one on a public template, from a host with an image that no other has.
func (h *host) onOwnImage(t *testing.T) *Snapshot {
	data, file := noise(7, 3<<20+5), t.TempDir()+"/image"
	check(t, os.WriteFile(file, data, 0o600))
	digest := fmt.Sprintf("%x", sha256.Sum256(data))
	return h.made(t, &meshv1.Manifest{Tenant: "tenant", Engagement: "e", Image: digest}, h.made(t, &meshv1.Manifest{Image: digest}, nil, ""), file)
}

func hostWith(t *testing.T, storage *blob.Store) *host {
	h := newHost(t, "host")
	h.options.Storage = storage
	return h
}

// sourceOf names a folder for each part, and no host.
func sourceOf(t *testing.T, n *Snapshot) Source {
	parts, err := n.Parts()
	check(t, err)
	source := Source{Tenant: "tenant", Ref: n.Ref, Folders: map[string]string{}}
	for _, part := range parts {
		source.Folders[part] = "for-" + part
	}
	return source
}

func keysIn(t *testing.T, storage *blob.Store, prefix string) (keys []string) {
	for object, err := range storage.List(t.Context(), prefix) {
		check(t, err)
		keys = append(keys, object.Key)
	}
	return keys
}

func TestDurableSnapshots(t *testing.T) {
	server := storetest.NewS3(t)
	stored := func(t *testing.T) (*blob.Store, *host, *Snapshot, Source) {
		storage := server.Store(t)
		a := hostWith(t, storage)
		n := a.onOwnImage(t)
		source := sourceOf(t, n)
		check(t, n.Upload(t.Context(), source.Folders))
		return storage, a, n, source
	}

	t.Run("AHostThatHasNothingRestoresOneAlone", func(t *testing.T) {
		storage := server.Store(t)
		a := hostWith(t, storage)
		image := a.addImage(t, "tenant", noise(1, 3<<20))
		for n, parts := range map[*Snapshot]int{a.onOwnImage(t): 3, a.onImage(t, "tenant", image, true): 3, a.onImage(t, "tenant", image, false): 2} {
			source := sourceOf(t, n)
			check(t, n.Upload(t.Context(), source.Folders))
			pulled, received, err := hostWith(t, storage).Pull(t.Context(), source)
			check(t, err)
			sameFiles(t, pulled, n)
			if !bytes.Equal(contentsOf(t, pulled, ImageFile), contentsOf(t, n, ImageFile)) || len(source.Folders) != parts {
				t.Errorf("the images differ, or the parts are not %d: %v", parts, source.Folders)
			}
			if len(received) != 1 || received[StorageName] < 8<<20 || received[StorageName] > 12<<20 {
				t.Errorf("it received %v", received)
			}
		}
		if all, own := keysIn(t, storage, ""), keysIn(t, storage, "tenant/"); !slices.Equal(all, own) {
			t.Errorf("not all are under the tenant's prefix: %v", all)
		}
	})

	t.Run("HostsAreAskedFirstButNotWaitedFor", func(t *testing.T) {
		storage, a, n, source := stored(t)
		source.Holders = []Peer{a.Peer}
		if _, received, err := hostWith(t, storage).Pull(t.Context(), source); err != nil || received[StorageName] > 0 {
			t.Errorf("with its holder up: %v, %v", received, err)
		}
		a.fault.Store(new(func(*meshv1.ReadChunksResponse) error { return status.Error(codes.Unavailable, "it went down") }))
		pulled, _, err := hostWith(t, storage).Pull(t.Context(), source)
		check(t, err)
		sameFiles(t, pulled, n)
	})

	t.Run("EveryObjectIsCheckedOnItsWayBack", func(t *testing.T) {
		storage, _, _, source := stored(t)
		tried := map[string]bool{}
		for _, key := range keysIn(t, storage, "") {
			kind := path.Dir(key) + path.Base(key)[:4]
			if tried[kind] {
				continue
			}
			tried[kind] = true
			good, err := storage.Get(t.Context(), key, 4<<20)
			check(t, err)
			// Damage that leaves each in good form.
			var bad []byte
			if index := (&meshv1.PartIndex{}); path.Base(key) == "index" {
				check(t, proto.Unmarshal(good, index))
				described := proto.Message(&meshv1.Manifest{Cpus: 99})
				if strings.Contains(key, "root-") {
					described = &meshv1.File{Size: 4 << 20}
				}
				more, _ := proto.Marshal(described)
				index.Description = append(index.Description, more...)
				bad, err = proto.Marshal(index)
			} else if bad, err = decompressor().DecodeAll(good, nil); err == nil {
				bad[len(bad)/2] ^= 1
				bad = compressor().EncodeAll(bad, nil)
			}
			check(t, errors.Join(err, storage.Put(t.Context(), key, bad)))
			b := hostWith(t, storage)
			if _, _, err := b.Pull(t.Context(), source); status.Code(err) != codes.DataLoss || b.Hold(source.Ref.GetId()) != nil {
				t.Errorf("with %s damaged: %v", key, err)
			}
			check(t, storage.Put(t.Context(), key, good))
		}
		if len(tried) != 6 {
			t.Errorf("tried %v", tried)
		}
	})

	t.Run("AnUploadWritesOnlyWhatIsMissing", func(t *testing.T) {
		storage, _, n, source := stored(t)
		keys := keysIn(t, storage, "tenant/for-"+n.ID()+"/")
		lost, marked := keys[1], keys[2]
		check(t, storage.Delete(t.Context(), lost))
		if _, _, err := hostWith(t, storage).Pull(t.Context(), source); status.Code(err) != codes.DataLoss {
			t.Errorf("with a pack missing: %v", err)
		}
		check(t, errors.Join(storage.Put(t.Context(), marked, []byte("mark")), n.Upload(t.Context(), source.Folders)))
		_, err := storage.Stat(t.Context(), lost)
		if mark, _ := storage.Get(t.Context(), marked, 4); err != nil || string(mark) != "mark" {
			t.Errorf("the missing one: %v; the other has %.4q", err, mark)
		}
	})

	t.Run("AnotherTenantsFoldersAreOutOfReach", func(t *testing.T) {
		storage, _, _, source := stored(t)
		other := source
		other.Tenant = "other"
		climbing := other
		climbing.Folders = maps.Clone(source.Folders)
		for part, folder := range source.Folders {
			climbing.Folders[part] = "../tenant/" + folder
		}
		for _, source := range []Source{other, climbing} {
			if _, _, err := hostWith(t, storage).Pull(t.Context(), source); err == nil {
				t.Errorf("pulled from %v", source.Folders)
			}
		}
	})

	t.Run("WhatIsDamagedOrDeletedIsNotStored", func(t *testing.T) {
		storage := server.Store(t)
		a := hostWith(t, storage)
		for _, name := range []string{vmm.StateFile, ImageFile, manifestFile} {
			n := a.onOwnImage(t)
			check(t, os.WriteFile(n.Path(name), bytes.ToUpper(contentsOf(t, n, name)), 0o600))
			if err := n.Upload(t.Context(), sourceOf(t, n).Folders); status.Code(err) != codes.DataLoss {
				t.Errorf("with its %s damaged: %v", name, err)
			}
		}
		n := a.onOwnImage(t)
		check(t, a.Drop(n.ID()))
		if err := n.Upload(t.Context(), sourceOf(t, n).Folders); err == nil || len(keysIn(t, storage, "tenant/for-"+n.ID()+"/")) > 0 {
			t.Errorf("once deleted: %v", err)
		}
	})

	t.Run("WhatAHostLacksIsNamed", func(t *testing.T) {
		storage, _, n, source := stored(t)
		bare := newHost(t, "bare")
		own := bare.onOwnImage(t)
		_, _, pulling := bare.Pull(t.Context(), source)
		for _, err := range []error{pulling, own.Upload(t.Context(), sourceOf(t, own).Folders)} {
			if status.Code(err) != codes.FailedPrecondition || !strings.Contains(err.Error(), "storage.s3") {
				t.Errorf("with no storage: %v", err)
			}
		}
		later, err := proto.Marshal(&meshv1.PartIndex{Format: indexFormat + 1})
		check(t, errors.Join(err, storage.Put(t.Context(), "tenant/for-"+n.ID()+"/index", later)))
		if _, _, err := hostWith(t, storage).Pull(t.Context(), source); !strings.Contains(fmt.Sprint(err), "upgrade Firebreak") {
			t.Errorf("with a later format: %v", err)
		}
	})
}
