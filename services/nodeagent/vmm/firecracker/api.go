package firecracker

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"
	"golang.org/x/sys/unix"
)

const socketFile = "api.sock"

// An api is the SDK's client, and the one request that its models are too old for.
type api struct {
	*sdk.Client
	http *http.Client
}

// connect waits until Firecracker listens in root. The result works until done is closed.
func connect(ctx context.Context, root string, done <-chan struct{}) (*api, error) {
	socket, err := awaitSocket(ctx, root+"/"+socketFile)
	if err != nil {
		return nil, err
	}
	go func() {
		<-done
		socket.Close()
	}()
	// Dialling through the handle reaches this very socket, whatever the VMM later puts at its
	// name, and however long that name is.
	path := fmt.Sprintf("/proc/self/fd/%d", socket.Fd())
	web := &http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		},
	}}
	operations := client.New(openapi.NewWithClient(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes, web), strfmt.Default).Operations
	a := &api{Client: sdk.NewClient(path, nil, false, sdk.WithOpsClient(operations)), http: web}
	// The file appears a moment before Firecracker listens on it.
	return a, poll(ctx, func() error {
		_, err := a.GetInstanceInfo(ctx)
		return err
	})
}

func awaitSocket(ctx context.Context, path string) (socket *os.File, err error) {
	err = poll(ctx, func() error {
		socket, err = os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
		return err
	})
	return socket, err
}

func poll(ctx context.Context, try func() error) error {
	for wait := time.Millisecond; ; wait = min(wait+wait/4, 50*time.Millisecond) {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for Firecracker's API: %w", err)
		case <-time.After(wait):
		}
	}
}

// loadSnapshot leaves the VM paused.
func (a *api) loadSnapshot(ctx context.Context, state, memory string) error {
	body, err := json.Marshal(map[string]any{
		"snapshot_path":     state,
		"mem_backend":       map[string]string{"backend_type": "File", "backend_path": memory},
		"track_dirty_pages": true,
	})
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, "http://localhost/snapshot/load", bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := a.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusNoContent {
		fault, _ := io.ReadAll(io.LimitReader(response.Body, 1024))
		return fmt.Errorf("loading the snapshot: %s", fault)
	}
	return nil
}
