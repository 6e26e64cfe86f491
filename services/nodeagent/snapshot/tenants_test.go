package snapshot

import (
	"errors"
	"os"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// apart fails unless two snapshots' files are two files, which so have no page of the cache in common.
func apart(t *testing.T, a, b *Snapshot, name string) {
	t.Helper()
	ours, oursErr := os.Stat(a.Path(name))
	theirs, theirsErr := os.Stat(b.Path(name))
	if check(t, errors.Join(oursErr, theirsErr)); os.SameFile(ours, theirs) {
		t.Errorf("two tenants have one %s", name)
	}
}

func TestTenantsShareOnlyPublicTemplates(t *testing.T) {
	a, b := newHost(t, "a"), newHost(t, "b")
	template := a.take(t, nil, "", pagesOf(1, 0, 500, 2), nil)
	first, sent := b.pull(t, a.take(t, template, "one/shop", pagesOf(2, 0, 300, 7), nil), a.Peer)
	about(t, "with the template", sent, 800)
	second, sent := b.pull(t, a.take(t, template, "two/shop", pagesOf(2, 0, 300, 7), nil), a.Peer)
	about(t, "the same pages, in another tenant's engagement of the same name", sent, 300)
	apart(t, first, second, vmm.MemoryFile)

	// The same image: built by each, and under a snapshot whose host has only the other's.
	data := noise(3, 1<<20)
	ours, theirs := b.addImage(t, "one", data), b.addImage(t, "two", data)
	apart(t, ours, theirs, ImageFile)
	pulled, sent := b.pull(t, a.onImage(t, "three", a.addImage(t, "three", data), false), a.Peer)
	if apart(t, pulled, ours, ImageFile); sent < len(data) {
		t.Errorf("an image that only other tenants had here took %d bytes", sent)
	}
}

func TestToOneTenantAPeerHasNothingOfAnothers(t *testing.T) {
	a := newHost(t, "a")
	template := a.take(t, nil, "", pagesOf(1, 0, 1, 1), nil)
	ours, theirs := a.take(t, template, "one/shop", pagesOf(2, 0, 1, 1), nil), a.take(t, template, "two/shop", pagesOf(3, 0, 1, 1), nil)
	image := a.addImage(t, "two", noise(4, pageSize))
	ask := func(tenant, id string, chunkOf *Snapshot) (manifest, chunk codes.Code) {
		stream, err := a.Client.ReadManifest(t.Context(), &meshv1.ReadManifestRequest{Tenant: tenant, Id: id})
		check(t, err)
		_, manifestErr := stream.Recv()
		hash := chunkOf.Manifest.GetFiles()[0].GetChunks()[0].GetSha256()
		_, err = a.Client.ReadChunks(t.Context(), &meshv1.ReadChunksRequest{Tenant: tenant, Id: id, Sha256: [][]byte{hash}})
		return status.Code(manifestErr), status.Code(err)
	}
	for _, n := range []*Snapshot{theirs, image} {
		for tenant, want := range map[string]codes.Code{"two": codes.OK, "one": codes.NotFound, "": codes.NotFound} {
			if manifest, chunk := ask(tenant, n.ID(), n); manifest != want || chunk != want {
				t.Errorf("%q asked for %s: %s, %s", tenant, n.ID(), manifest, chunk)
			}
		}
		for _, open := range []*Snapshot{ours, template} {
			if manifest, chunk := ask("one", open.ID(), n); manifest != codes.OK || chunk != codes.NotFound {
				t.Errorf("asked for a chunk of %s as one of %s: %s, %s", n.ID(), open.ID(), manifest, chunk)
			}
		}
	}
}

func TestAHostUsesNothingOfOneTenantsForAnother(t *testing.T) {
	a, b := newHost(t, "a"), newHost(t, "b")
	theirs := a.addImage(t, "two", noise(1, pageSize))
	b.pull(t, theirs, a.Peer)
	public, err := a.NewDraft(&meshv1.Manifest{Id: "template-public", Base: theirs.Ref})
	check(t, err)
	template, err := public.Commit(false)
	check(t, err)
	for what, source := range map[string]Source{
		"an image that it has":      {Tenant: "one", Ref: theirs.Ref},
		"a snapshot on that":        {Tenant: "one", Ref: a.onImage(t, "one", theirs, true).Ref},
		"a public template on that": {Tenant: "two", Ref: template.Ref},
	} {
		source.Holders = []Peer{a.Peer}
		if _, _, err := b.Pull(t.Context(), source); err == nil {
			t.Errorf("it gave %s", what)
		}
	}
}
