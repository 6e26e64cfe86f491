package oci

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A Healthcheck is HEALTHCHECK. What the image leaves to the default is 0.
type Healthcheck struct {
	// Test is ["CMD", program, arguments...], ["CMD-SHELL", script] or ["NONE"].
	Test                           []string
	Interval, Timeout, StartPeriod time.Duration
	Retries                        int
}

// configFile has only what is used, so that an oddity elsewhere refuses no image.
type configFile struct {
	OS, Architecture string
	RootFS           struct {
		DiffIDs []v1.Hash `json:"diff_ids"`
	}
	Config struct {
		User, WorkingDir     string
		Env, Entrypoint, Cmd []string
		Volumes              map[string]struct{}
		Healthcheck          *Healthcheck
	}
}

func newImage(config blob, layers []blob) (*Image, error) {
	text, err := config.read()
	var file configFile
	if err == nil {
		err = json.Unmarshal(text, &file)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("reading its configuration: %w", err)
	case file.OS == "" && file.Architecture == "":
		return nil, errNotAnImage
	case file.OS != wanted.OS || file.Architecture != wanted.Architecture:
		return nil, wrongPlatform([]string{file.OS + "/" + file.Architecture})
	case len(layers) > MaxLayers:
		return nil, fmt.Errorf("it has %d layers, and the limit is %d", len(layers), MaxLayers)
	case len(layers) != len(file.RootFS.DiffIDs):
		return nil, fmt.Errorf("its manifest has %d layers, but its configuration has %d", len(layers), len(file.RootFS.DiffIDs))
	}

	c := file.Config
	image := &Image{
		ID:     fmt.Sprintf("sha256:%x", sha256.Sum256(text)),
		Config: &firebreakv1.ImageConfig{User: c.User, Env: map[string]string{}, Entrypoint: c.Entrypoint, Command: c.Cmd},
	}
	for i, stored := range layers {
		if file.RootFS.DiffIDs[i] == (v1.Hash{}) || stored.size > MaxBytes {
			return nil, fmt.Errorf("layer %d has no digest, or is over %d GiB", i+1, MaxBytes>>30)
		}
		image.layers = append(image.layers, layer{stored, file.RootFS.DiffIDs[i]})
	}
	for _, variable := range c.Env {
		if key, value, ok := strings.Cut(variable, "="); ok && key != "" {
			image.Config.Env[key] = value
		}
	}
	if slices.Equal(c.Entrypoint, []string{""}) { // How an image drops its parent's.
		image.Config.Entrypoint = nil
	}
	if c.WorkingDir != "" {
		image.Config.Directory = path.Join("/", c.WorkingDir)
	}
	image.directories = append(slices.Sorted(maps.Keys(c.Volumes)), image.Config.Directory)
	if c.Healthcheck != nil && len(c.Healthcheck.Test) > 0 {
		image.Healthcheck = c.Healthcheck
	}
	return image, nil
}
