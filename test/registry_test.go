package test

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	"github.com/firebreak-dev/firebreak/internal/oci"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// registry serves some of the lab's images until the test ends, for the CLI to pull as ADDRESS/NAME.
// It is on the loopback of the lab's Host, where TLS is not asked for.
func (w *world) registry(t *testing.T, images ...string) (address string) {
	t.Helper()
	listener, err := w.Host.Listen("127.0.0.1:0")
	check(t, err)
	server := &http.Server{Handler: registry.New(registry.Logger(log.New(io.Discard, "", 0))), ReadHeaderTimeout: patience}
	go server.Serve(listener) //nolint:errcheck // It ends with the test.
	t.Cleanup(func() { server.Close() })
	address = listener.Addr().String()

	transport := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return w.Host.Dial(ctx, address) }}
	defer transport.CloseIdleConnections()
	for _, image := range images {
		index, err := layout.ImageIndexFromPath(testenv.Prefix().LabImage(image))
		check(t, err)
		ref, err := name.ParseReference(address + "/" + image)
		check(t, err)
		check(t, remote.WriteIndex(ref, index, remote.WithContext(t.Context()), remote.WithTransport(transport)))
	}
	return address
}

// labTemplate returns the name of a small template of one of the lab's images. A world builds each once.
func (w *world) labTemplate(t *testing.T, image string) string {
	t.Helper()
	spec := imagebuild.Spec{Image: oci.LayoutPrefix + testenv.Prefix().LabImage(image), MemoryMiB: 256, DiskMiB: 256}
	built, err := imagebuild.Ensure(t.Context(), w.Client, spec, nil)
	check(t, err)
	return built.Template.GetName()
}
