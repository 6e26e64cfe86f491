package test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	"github.com/firebreak-dev/firebreak/internal/oci"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func labImage(t *testing.T, image string) v1.Image {
	t.Helper()
	index, err := layout.ImageIndexFromPath(testenv.Prefix().LabImage(image))
	check(t, err)
	list, err := index.IndexManifest()
	check(t, err)
	found, err := index.Image(list.Manifests[0].Digest)
	check(t, err)
	return found
}

// newRegistry returns go-containerregistry's, with images by their names.
func newRegistry(t *testing.T, images map[string]v1.Image) http.Handler {
	t.Helper()
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(handler)
	defer server.Close()
	for repository, image := range images {
		ref, err := name.ParseReference(server.Listener.Addr().String() + "/" + repository)
		check(t, err)
		check(t, remote.Write(ref, image, remote.WithContext(t.Context())))
	}
	return handler
}

// registry serves some of the lab's images until the test ends, for the CLI to pull as ADDRESS/NAME.
// It is on the loopback of the lab's Host, where TLS is not asked for.
func (w *world) registry(t *testing.T, names ...string) (address string) {
	t.Helper()
	images := map[string]v1.Image{}
	for _, name := range names {
		images[name] = labImage(t, name)
	}
	listener, err := w.Host.Listen("127.0.0.1:0")
	check(t, err)
	server := &http.Server{Handler: newRegistry(t, images), ReadHeaderTimeout: patience}
	go server.Serve(listener) //nolint:errcheck // It ends with the test.
	t.Cleanup(func() { server.Close() })
	return listener.Addr().String()
}

// labTemplate returns the name of a small template of one of the lab's images. A world builds each once.
func (w *world) labTemplate(t *testing.T, image string) string {
	t.Helper()
	spec := imagebuild.Spec{Image: oci.LayoutPrefix + testenv.Prefix().LabImage(image), MemoryMiB: 256, DiskMiB: 256}
	// Not by Ensure, whose templates go with their engagements.
	if _, err := imagebuild.Build(t.Context(), w.Client, "lab-"+image, spec, nil); status.Code(err) != codes.AlreadyExists {
		check(t, err)
	}
	return "lab-" + image
}
