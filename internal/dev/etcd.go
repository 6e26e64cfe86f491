package dev

import (
	"context"
	"errors"
	"net/url"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// Etcd runs a one-member etcd that only members of the mesh can reach.
func Etcd(ctx context.Context, env service.Env) error {
	config := embed.NewConfig()
	config.Dir, config.LogLevel = "data", "panic" // Its errors come back from StartEtcd and Err.
	config.ListenClientUrls = []url.URL{{Scheme: "https", Host: env.Config.Listen}}
	config.AdvertiseClientUrls = config.ListenClientUrls
	config.ListenPeerUrls = nil
	config.EnableGRPCGateway = false
	config.ClientTLSInfo = transport.TLSInfo{CertFile: pki.IdentityFile, KeyFile: pki.IdentityFile, TrustedCAFile: pki.CAFile, ClientCertAuth: true}
	config.AutoCompactionMode, config.AutoCompactionRetention = "periodic", "10m"
	config.TickMs, config.ElectionMs = 20, 200 // Alone, it only has to elect itself.

	server, err := embed.StartEtcd(config)
	if err != nil {
		return err
	}
	defer server.Close()
	for ready := server.Server.ReadyNotify(); ; ready = nil {
		select {
		case <-ready:
			env.Ready(server.Clients[0].Addr().String())
		case <-ctx.Done():
			return nil
		case err := <-server.Err():
			return err
		case <-server.Server.StopNotify():
			return errors.New("etcd stopped")
		}
	}
}
