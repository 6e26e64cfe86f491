package oci

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// maxNesting bounds indexes within indexes.
const maxNesting = 8

var (
	wanted = v1.Platform{OS: "linux", Architecture: "amd64"}

	errNotAnImage = errors.New("it is not a container image, but some other artifact")
)

// A store has an image's parts. A registry keeps manifests apart from the rest.
type store interface {
	manifest(v1.Descriptor) blob
	blob(v1.Descriptor) blob
}

// A document is an index or a manifest.
type document struct {
	SchemaVersion int
	Manifests     []v1.Descriptor
	Config        *v1.Descriptor
	Layers        []v1.Descriptor
}

// descend goes from an index or a manifest to the image for our platform.
func descend(s store, from blob) (*Image, error) {
	for range maxNesting {
		text, err := from.read()
		var d document
		if err == nil {
			err = json.Unmarshal(text, &d)
		}
		switch {
		case err != nil:
			return nil, fmt.Errorf("reading its manifest: %w", err)
		case d.SchemaVersion == 1:
			return nil, errors.New("its manifest is of Docker's first schema, which is not read; push it again with a current tool")
		case d.Config != nil:
			var layers []blob
			for _, l := range d.Layers {
				layers = append(layers, s.blob(l))
			}
			return newImage(s.blob(*d.Config), layers)
		}
		fit, err := forPlatform(d.Manifests)
		if err != nil {
			return nil, err
		}
		from = s.manifest(fit[0])
	}
	return nil, fmt.Errorf("its indexes are nested more than %d deep", maxNesting)
}

// forPlatform returns those that may be for our platform, the best first. There is at least one.
func forPlatform(all []v1.Descriptor) ([]v1.Descriptor, error) {
	var plain, variants, unmarked []v1.Descriptor
	var others []string
	for _, d := range all {
		switch p := d.Platform; {
		case p == nil:
			unmarked = append(unmarked, d)
		case p.OS == "unknown": // An attestation.
		case p.OS != wanted.OS || p.Architecture != wanted.Architecture:
			others = append(others, p.String())
		case p.Variant == "" || p.Variant == "v1":
			plain = append(plain, d)
		default:
			variants = append(variants, d)
		}
	}
	if fit := slices.Concat(plain, variants, unmarked); len(fit) > 0 {
		return fit, nil
	}
	if len(others) == 0 {
		return nil, errNotAnImage
	}
	return nil, wrongPlatform(others)
}

func wrongPlatform(has []string) error {
	return fmt.Errorf("it is for %s, and guests are %s; build or save it with --platform %[2]s", listed(has), wanted)
}

// listed is for an error.
func listed(names []string) string {
	slices.Sort(names)
	return fmt.Sprintf("%.1000s", strings.Join(slices.Compact(names), ", "))
}
