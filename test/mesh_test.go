package test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestOnlyTheNodeagentStaysRoot(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	pids := w.services(t)
	pids["dev"], pids["vmm"] = w.dev.PID(), w.vmm(t, g.GetId())

	users := map[string]string{}
	for role, pid := range pids {
		threads, _ := filepath.Glob(proc(pid) + "/task/*")
		uid := strings.Fields(testenv.ProcStatus(t, proc(pid))["Uid"])[0]
		if other, taken := users[uid]; taken || (uid == "0") != (role == "nodeagent") {
			t.Errorf("the %s runs as user %s, like %q", role, uid, other)
		}
		users[uid] = role
		if role == "nodeagent" {
			continue
		}
		capabilities := fmt.Sprintf("%016x", 0)
		if role == "proxy" {
			capabilities = fmt.Sprintf("%016x", 1<<unix.CAP_NET_RAW)
		}
		for _, thread := range threads {
			s := testenv.ProcStatus(t, thread)
			all := strings.Join(slices.Repeat([]string{uid}, 4), " ")
			if s["Uid"] != all || s["Gid"] != all || s["CapEff"] != capabilities || s["CapPrm"] != capabilities {
				t.Errorf("a thread of the %s: uids %s, gids %s, capabilities %s of %s", role, s["Uid"], s["Gid"], s["CapEff"], s["CapPrm"])
			}
			if role != "vmm" && (s["CapBnd"] != capabilities || s["NoNewPrivs"] != "1" || s["Groups"] != "") {
				t.Errorf("a thread of the %s could gain privileges: %v", role, s)
			}
		}
		if role != "dev" && role != "vmm" {
			root, _ := os.Readlink(proc(pid) + "/root")
			equal(t, "the root directory of the "+role, filepath.Base(root), role)
		}
	}
}

// listeners returns every TCP address that a process listens on.
func (w *world) listeners(t *testing.T, pid int) []string {
	t.Helper()
	held := map[string]bool{}
	fds, _ := filepath.Glob(proc(pid) + "/fd/*")
	for _, fd := range fds {
		target, _ := os.Readlink(fd)
		held[target] = true
	}
	var addresses []string
	check(t, w.Host.Do(func() error {
		for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
			sockets, err := netlink.SocketDiagTCP(family)
			if err != nil {
				return err
			}
			for _, s := range sockets {
				if s.State == netlink.TCP_LISTEN && held[fmt.Sprintf("socket:[%d]", s.INode)] {
					addresses = append(addresses, fmt.Sprintf("%s:%d", s.ID.Source, s.ID.SourcePort))
				}
			}
		}
		return nil
	}))
	return addresses
}

// meshListeners leaves out the console's.
func (w *world) meshListeners(t *testing.T, role string) []string {
	t.Helper()
	console := w.config(t, role).Console.Listen
	return slices.DeleteFunc(w.listeners(t, w.services(t)[role]), func(address string) bool { return address == console })
}

func TestDevListensOnLoopbackOnly(t *testing.T) {
	w := shared(t)
	for role := range w.services(t) {
		if addresses := w.meshListeners(t, role); len(addresses) != 1 || !strings.HasPrefix(addresses[0], "127.0.0.1:") {
			t.Errorf("the %s listens on %v", role, addresses)
		}
	}
	contains(t, w.config(t, "monitor").Console.Listen, "127.0.0.1:")
	contains(t, w.cli(t, "dev", "--console", "192.0.2.2:7480").stderr, "loopback only")
	equal(t, "dev's own listeners", len(w.listeners(t, w.dev.PID())), 0)
	contains(t, w.cli(t, "dev", "--listen", "192.0.2.2:7443").stderr, "loopback only")
	contains(t, w.cli(t, "dev").stderr, "another `firebreak dev` is using")
}

func (w *world) dial(t *testing.T, role string, transport credentials.TransportCredentials) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient("passthrough:///"+w.meshListeners(t, role)[0],
		grpc.WithContextDialer(w.Host.Dial), grpc.WithTransportCredentials(transport))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func (w *world) credentials(t *testing.T, role string) *pki.Credentials {
	t.Helper()
	creds, err := pki.Load(w.config(t, role).Dir)
	check(t, err)
	return creds
}

// methods asks a server, by reflection, for all of its methods that are ours.
func methods(t *testing.T, conn *grpc.ClientConn) []protoreflect.MethodDescriptor {
	t.Helper()
	stream, err := grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context())
	check(t, err)
	check(t, stream.Send(&grpc_reflection_v1.ServerReflectionRequest{MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{}}))
	reply, err := stream.Recv()
	check(t, errors.Join(err, stream.CloseSend()))
	var found []protoreflect.MethodDescriptor
	for _, listed := range reply.GetListServicesResponse().GetService() {
		if !strings.HasPrefix(listed.GetName(), "firebreak.") {
			continue
		}
		descriptor, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(listed.GetName()))
		check(t, err)
		if service, ok := descriptor.(protoreflect.ServiceDescriptor); ok {
			for i := range service.Methods().Len() {
				found = append(found, service.Methods().Get(i))
			}
		}
	}
	if len(found) == 0 {
		t.Fatal("reflection lists no method")
	}
	return found
}

// invoke calls any kind of method with one message, and returns the status of its first reply.
func invoke(ctx context.Context, conn *grpc.ClientConn, method protoreflect.MethodDescriptor, request proto.Message) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	name := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, name)
	if err != nil {
		return err
	}
	_ = stream.SendMsg(request)
	_ = stream.CloseSend()
	if err := stream.RecvMsg(&emptypb.Empty{}); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func TestEachMeshMethodAdmitsOnlyItsCallers(t *testing.T) {
	w := shared(t)
	// Stated here apart from the protos, so that widening a rule takes two changes.
	callers := map[string][]string{
		"NodeService": {"scheduler"}, "ImageService": {"scheduler"}, "CommandService": {"scheduler"}, "FileService": {"scheduler"}, "PortService": {"scheduler"}, "EventService": {"scheduler"},
		"BoardService": {"scheduler"}, "RoutesService": {"scheduler"},
		"ProxyService": {"nodeagent"}, "PeerService": {"nodeagent"}, "IngestService": {"scheduler", "nodeagent", "proxy", "listener"},
		"ListenerService": {"scheduler"}, "PassLease": {"listener"}, "CallbackService": {"scheduler"}, "TunnelService": {"proxy"},
		"GuardService": {"scheduler", "monitor"}, "ExportSnapshot": {"scheduler"},
		"CreateConsoleLink": {"scheduler"}, "EvidenceService": {"scheduler"},
		"StoreService": {"scheduler"}, "DecoyService": {"scheduler"}, "SigningService": {"scheduler"}, "MonitorPeerService": {"monitor"},
	}
	// These share a service with a method that is passed on, and are themselves for tokens alone.
	publicOnly := []string{"Pause", "Resume", "Kill", "ListHalts", "GetConsoleUser"}
	callers["RenewCertificate"] = []string{"scheduler", "nodeagent", "proxy", "listener", "monitor", "etcd"}
	callers["GetKeys"], callers["GetOutbound"] = []string{"proxy"}, []string{"monitor"}
	atScheduler := slices.DeleteFunc(methods(t, w.Conn()), func(m protoreflect.MethodDescriptor) bool { return m.ParentFile().Package() != "firebreak.mesh.v1" })
	for _, server := range []string{"scheduler", "nodeagent", "proxy", "listener", "monitor"} {
		for _, caller := range []string{"scheduler", "nodeagent", "proxy", "listener", "monitor", "etcd"} {
			conn := w.dial(t, server, credentials.NewTLS(w.credentials(t, caller).Client(pki.Role(server))))
			health, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
			check(t, err)
			equal(t, "health", health.GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)
			served := atScheduler
			if server != "scheduler" {
				served = methods(t, conn)
			}
			for _, method := range served {
				err := invoke(t.Context(), conn, method, &emptypb.Empty{})
				roles, own := callers[string(method.Name())]
				if !own {
					roles = callers[string(method.Parent().Name())]
				}
				if len(roles) == 0 && !slices.Contains(publicOnly, string(method.Name())) {
					t.Errorf("%s has no rule here", method.FullName())
				}
				admitted := slices.Contains(roles, caller)
				if refused := status.Code(err) == codes.PermissionDenied; refused == admitted {
					t.Errorf("the %s calling %s on the %s: %v", caller, method.Name(), server, err)
				}
			}
		}
	}
}

func TestTheMeshNeedsACertificateFromItsOwnCA(t *testing.T) {
	w := shared(t)
	dir := t.TempDir()
	foreignCA, err := pki.OpenAuthority(filepath.Join(dir, "authority.pem"))
	check(t, err)
	check(t, foreignCA.Issue(dir, pki.Identity{Role: pki.Scheduler, Instance: "local"}))
	foreign, err := tls.LoadX509KeyPair(filepath.Join(dir, pki.IdentityFile), filepath.Join(dir, pki.IdentityFile))
	check(t, err)

	for _, server := range []string{"nodeagent", "proxy", "listener", "monitor", "etcd"} {
		valid := w.credentials(t, "scheduler").Client(pki.Role(server))
		call := func(transport credentials.TransportCredentials) error {
			conn := w.dial(t, server, transport)
			if server == "etcd" {
				_, err := etcdserverpb.NewKVClient(conn).Range(t.Context(), &etcdserverpb.RangeRequest{Key: []byte("/firebreak/format")})
				return err
			}
			_, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
			return err
		}
		check(t, call(credentials.NewTLS(valid)))

		none, other := valid.Clone(), valid.Clone()
		none.GetClientCertificate = nil
		other.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &foreign, nil }
		wantCode(t, call(credentials.NewTLS(none)), codes.Unavailable, "")
		wantCode(t, call(credentials.NewTLS(other)), codes.Unavailable, "")
		wantCode(t, call(insecure.NewCredentials()), codes.Unavailable, "")
		// Nor does a client take one service for another.
		wantCode(t, call(credentials.NewTLS(w.credentials(t, "scheduler").Client(pki.Scheduler))), codes.Unavailable, "certificate is valid for")
	}

	// The caller's certificate, not its word, says who recorded an event.
	g := w.guest(t)
	monitor := meshv1.NewIngestServiceClient(w.dial(t, "monitor", credentials.NewTLS(w.credentials(t, "proxy").Client(pki.Monitor))))
	_, err = monitor.Ingest(t.Context(), &meshv1.IngestRequest{
		Tenant: "default", Engagement: g.GetEngagement(), Stream: "s", FirstSequence: 1,
		Events: []*firebreakv1.Event{{Kind: "claim", Producer: "scheduler/local"}},
	})
	check(t, err)
	equal(t, "the producer", g.events("claim")[0].GetProducer(), "proxy/local")
}
