package machine

import (
	"fmt"
	"os"
	"slices"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// maxTemplates bounds the sizes that a host keeps ready, since templates come and go without
// telling it. One that a machine or a snapshot still needs stays until they have gone.
const maxTemplates = 16

// maxBuiltTemplates is the same for built images, which so never crowd out the host's own.
const maxBuiltTemplates = 64

func sizeIn(m *meshv1.Manifest) Size {
	size := Size{CPUs: int(m.GetCpus()), MemoryMiB: int(m.GetMemoryMib()), DiskMiB: int(m.GetDiskMib())}
	if m.GetImageTenant() != "" {
		size.Image = m.GetBase().GetId()
	}
	return size
}

// Template returns the snapshot that machines of a size are restored from, held, or nil if the host
// has none. Having one proves that its driver boots.
func (h *Host) Template(size Size) *snapshot.Snapshot {
	h.mu.Lock()
	defer h.mu.Unlock()
	i := slices.IndexFunc(h.templates, func(t *snapshot.Snapshot) bool { return sizeIn(t.Manifest) == size })
	if i < 0 {
		return nil
	}
	template := h.templates[i]
	h.templates = append(slices.Delete(h.templates, i, i+1), template)
	touch(template)
	return h.Snapshots.Hold(template.ID())
}

// touch tells the next process which templates were used last.
func touch(template *snapshot.Snapshot) { _ = os.Chtimes(template.Dir(), time.Time{}, time.Now()) }

// UseTemplate makes a snapshot that the caller holds the template for its size.
func (h *Host) UseTemplate(template *snapshot.Snapshot) error {
	if !template.IsTemplate() || template.Manifest.GetCompatibility() != h.compatibility {
		return fmt.Errorf("%s is not a template for this host", template.ID())
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	held := h.Snapshots.Hold(template.ID())
	i := slices.IndexFunc(h.templates, func(t *snapshot.Snapshot) bool { return sizeIn(t.Manifest) == sizeIn(template.Manifest) })
	if i < 0 {
		i = h.crowdedOutBy(template)
	}
	if i >= 0 {
		if h.templates[i].ID() != template.ID() {
			h.endPool(func(p *pool) bool { return p.template == h.templates[i].ID() })
		}
		h.templates[i].Release()
		h.templates = slices.Delete(h.templates, i, i+1)
	}
	h.templates = append(h.templates, held)
	touch(template)
	return nil
}

// crowdedOutBy needs the lock. It returns the index of the template that must go, or -1.
func (h *Host) crowdedOutBy(template *snapshot.Snapshot) int {
	isBuilt := func(t *snapshot.Snapshot) bool { return t.Manifest.GetImageTenant() != "" }
	room := maxTemplates
	if isBuilt(template) {
		room = maxBuiltTemplates
	}
	for i, t := range slices.Backward(h.templates) {
		if isBuilt(t) == isBuilt(template) {
			if room--; room == 0 {
				return i
			}
		}
	}
	return -1
}

// ForgetTemplates stops keeping those of a built image ready.
func (h *Host) ForgetTemplates(image string) {
	h.endPool(func(p *pool) bool { return p.image == image })
	h.mu.Lock()
	defer h.mu.Unlock()
	h.templates = slices.DeleteFunc(h.templates, func(t *snapshot.Snapshot) bool {
		if sizeIn(t.Manifest).Image != image {
			return false
		}
		t.Release()
		return true
	})
}

// findTemplates takes up those that an earlier process left for this image, driver and CPU.
func (h *Host) findTemplates() {
	found := h.Snapshots.HoldAll((*snapshot.Snapshot).IsTemplate)
	used := map[*snapshot.Snapshot]time.Time{}
	for _, template := range found {
		if info, err := os.Stat(template.Dir()); err == nil {
			used[template] = info.ModTime()
		}
	}
	slices.SortFunc(found, func(a, b *snapshot.Snapshot) int { return used[a].Compare(used[b]) })
	for _, template := range found {
		// Only its image's going would ever end one whose image has gone already.
		image := sizeIn(template.Manifest).Image
		if image == "" || slices.ContainsFunc(found, func(t *snapshot.Snapshot) bool { return t.ID() == image }) {
			_ = h.UseTemplate(template) // It refuses the others.
		}
		template.Release()
	}
}
