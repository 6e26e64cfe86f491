// Package etcd runs a member of etcd that only members of the mesh can reach. It is etcd's own
// server, with our certificates.
package etcd

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// Main runs one member.
func Main(ctx context.Context, env service.Env) error {
	config := embed.NewConfig()
	config.Dir, config.LogLevel = "data", "panic" // Its errors come back from StartEtcd and Err.
	config.ListenClientUrls = []url.URL{{Scheme: "https", Host: env.Config.Listen}}
	config.AdvertiseClientUrls = config.ListenClientUrls
	config.ListenPeerUrls = nil
	config.EnableGRPCGateway = false
	config.MaxTxnOps = 1024 // A set of replicas changes in one transaction, with a few records for each.
	config.ClientTLSInfo = transport.TLSInfo{CertFile: pki.IdentityFile, KeyFile: pki.IdentityFile, TrustedCAFile: pki.CAFile, ClientCertAuth: true}
	config.AutoCompactionMode, config.AutoCompactionRetention = "periodic", "10m"
	if len(env.Config.EtcdMember.Peers) == 0 {
		config.TickMs, config.ElectionMs = 20, 200 // Alone, it only has to elect itself.
	} else if err := addPeers(config, env.Credentials.Identity.Instance, env.Config.EtcdMember.Peers); err != nil {
		return err
	}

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

func addPeers(config *embed.Config, name string, peers map[string]string) error {
	if peers[name] == "" {
		return fmt.Errorf("etcd_member.peers does not list %q, the name in this member's certificate", name)
	}
	var members []string
	for other, address := range peers {
		members = append(members, other+"=https://"+address)
	}
	config.Name, config.InitialCluster = name, strings.Join(members, ",")
	config.ListenPeerUrls = []url.URL{{Scheme: "https", Host: peers[name]}}
	config.AdvertisePeerUrls = config.ListenPeerUrls
	// No other service may pass for a member.
	config.PeerTLSInfo = config.ClientTLSInfo
	config.PeerTLSInfo.AllowedCNs = []string{string(pki.Etcd)}
	return nil
}
