package oci

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// Where an index names an image: in full, and by its tag alone.
var nameAnnotations = []string{"io.containerd.image.name", "org.opencontainers.image.ref.name"}

// A layout is a directory or an archive with OCI's index.json, Docker's manifest.json, or both.
type layout struct{ folder }

func (l layout) file(name string, digest v1.Hash) blob {
	file, size, err := l.open(name)
	if err == nil {
		file.Close()
	}
	return blob{func() (io.ReadCloser, error) {
		file, _, err := l.open(name)
		return file, err
	}, digest, size}
}

func (l layout) manifest(d v1.Descriptor) blob { return l.blob(d) }

func (l layout) blob(d v1.Descriptor) blob {
	return l.file(path.Join("blobs", d.Digest.Algorithm, d.Digest.Hex), d.Digest)
}

func (l layout) decode(name string, into any) error {
	text, err := l.file(name, v1.Hash{}).read()
	if err == nil {
		err = json.Unmarshal(text, into)
	}
	if err != nil {
		return fmt.Errorf("reading %s: %w", name, err)
	}
	return nil
}

func openLocal(ctx context.Context, path, tag string) (*Image, error) {
	f, err := openFolder(ctx, path)
	if err != nil {
		return nil, err
	}
	image, err := layout{f}.image(tag)
	if err != nil {
		f.Close()
		return nil, err
	}
	image.store = f
	return image, nil
}

// image prefers the index, since manifest.json has only the platform of the machine that saved it.
func (l layout) image(tag string) (*Image, error) {
	var index document
	if err := l.decode("index.json", &index); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if len(index.Manifests) == 0 {
		return l.saved(tag)
	}
	tagged, err := pick(index.Manifests, tag, func(d v1.Descriptor) (names []string, id string) {
		for _, key := range nameAnnotations {
			if name := d.Annotations[key]; name != "" {
				names = append(names, name)
			}
		}
		if len(names) == 0 && d.Platform != nil {
			return nil, "" // One platform of the only image.
		}
		return names, d.Digest.String()
	})
	if err == nil {
		tagged, err = forPlatform(tagged)
	}
	if err != nil {
		return nil, err
	}
	return descend(l, l.manifest(tagged[0]))
}

// saved reads what `docker save` wrote before Docker 25.
func (l layout) saved(tag string) (*Image, error) {
	type entry struct {
		Config           string
		RepoTags, Layers []string
	}
	var entries []entry
	if err := l.decode("manifest.json", &entries); errors.Is(err, fs.ErrNotExist) || err == nil && len(entries) == 0 {
		return nil, errors.New("it lists no image in an index.json or a manifest.json; expected an OCI layout or the output of `docker save` (not `docker export`)")
	} else if err != nil {
		return nil, err
	}
	tagged, err := pick(entries, tag, func(e entry) ([]string, string) { return e.RepoTags, configDigest(e.Config).String() })
	if err != nil {
		return nil, err
	}
	var layers []blob
	for _, name := range tagged[0].Layers[:min(len(tagged[0].Layers), MaxLayers+1)] {
		layers = append(layers, l.file(name, v1.Hash{}))
	}
	return newImage(l.file(tagged[0].Config, configDigest(tagged[0].Config)), layers)
}

// configDigest is in the file's name, from every tool known. Otherwise it is empty.
func configDigest(file string) v1.Hash {
	digest, err := v1.NewHash("sha256:" + strings.TrimPrefix(strings.TrimSuffix(path.Base(file), ".json"), "sha256:"))
	if err != nil {
		return v1.Hash{}
	}
	return digest
}

// pick returns the entries of the one image that has the tag or id, or with none of the only image.
// An image has several entries if it has several names or platforms.
func pick[T any](all []T, tag string, describe func(T) (names []string, id string)) ([]T, error) {
	var picked []T
	var known []string
	ids, labels := map[string]bool{}, map[string]bool{}
	for _, entry := range all {
		names, id := describe(entry)
		label := id
		if len(names) > 0 {
			label = names[0]
		}
		known = append(known, label)
		if tag == "" || tag == id || slices.ContainsFunc(names, func(name string) bool { return sameName(name, tag) }) {
			picked, ids[id], labels[label] = append(picked, entry), true, true
		}
	}
	switch {
	case len(picked) == 0:
		return nil, fmt.Errorf("it has no image named %q, only %s", tag, listed(known))
	case len(ids) > 1 && len(labels) > 1:
		return nil, fmt.Errorf("it has several images; add :NAME to its path, with one of %s", listed(known))
	}
	return picked, nil
}

// sameName allows for the registry and the tag that Docker assumes.
func sameName(a, b string) bool {
	first, errFirst := name.ParseReference(a)
	second, errSecond := name.ParseReference(b)
	return a == b || errFirst == nil && errSecond == nil && first.Name() == second.Name()
}
