// Package api implements the public gRPC services. Package auth has admitted each call, and
// protovalidate has checked its fields; what is left here is to keep callers to their own tenant
// and engagement.
package api

import (
	"cmp"
	"context"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
)

// A Server is all of the public services.
type Server struct {
	firebreakv1.UnimplementedTenantServiceServer
	firebreakv1.UnimplementedEngagementServiceServer
	firebreakv1.UnimplementedBoardServiceServer
	firebreakv1.UnimplementedTemplateServiceServer
	firebreakv1.UnimplementedSandboxServiceServer
	firebreakv1.UnimplementedSnapshotServiceServer
	firebreakv1.UnimplementedReplicaServiceServer
	firebreakv1.UnimplementedClusterServiceServer
	meshv1.UnimplementedCertificateServiceServer
	firebreakv1.UnimplementedCommandServiceServer
	firebreakv1.UnimplementedFileServiceServer
	firebreakv1.UnimplementedPortServiceServer
	firebreakv1.UnimplementedTrajectoryServiceServer
	firebreakv1.UnimplementedEventServiceServer
	firebreakv1.UnimplementedEvidenceServiceServer
	firebreakv1.UnimplementedCallbackServiceServer
	firebreakv1.UnimplementedHoldServiceServer
	firebreakv1.UnimplementedSecretServiceServer
	firebreakv1.UnimplementedAuditServiceServer
	firebreakv1.UnimplementedNetworkServiceServer
	firebreakv1.UnimplementedUpkeepServiceServer
	firebreakv1.UnimplementedDecoyServiceServer
	meshv1.UnimplementedKeyServiceServer
	meshv1.UnimplementedOutboundServiceServer

	Store   *state.Store
	Spool   *spool.Spool
	Fleet   *fleet.Fleet
	Monitor firebreakv1.EventServiceClient
	Archive firebreakv1.EvidenceServiceClient

	// spans has the steps that harnesses have sent to this scheduler.
	spans trajectory.Memory
}

// Register adds the services to a gRPC server.
func (s *Server) Register(server *grpc.Server) {
	firebreakv1.RegisterTenantServiceServer(server, s)
	firebreakv1.RegisterEngagementServiceServer(server, s)
	firebreakv1.RegisterBoardServiceServer(server, s)
	firebreakv1.RegisterTemplateServiceServer(server, s)
	firebreakv1.RegisterSandboxServiceServer(server, s)
	firebreakv1.RegisterSnapshotServiceServer(server, s)
	firebreakv1.RegisterReplicaServiceServer(server, s)
	firebreakv1.RegisterClusterServiceServer(server, s)
	meshv1.RegisterCertificateServiceServer(server, s)
	firebreakv1.RegisterCommandServiceServer(server, s)
	firebreakv1.RegisterFileServiceServer(server, s)
	firebreakv1.RegisterPortServiceServer(server, s)
	firebreakv1.RegisterTrajectoryServiceServer(server, s)
	s.registerSpans(server)
	firebreakv1.RegisterEventServiceServer(server, s)
	firebreakv1.RegisterEvidenceServiceServer(server, s)
	firebreakv1.RegisterCallbackServiceServer(server, s)
	firebreakv1.RegisterHoldServiceServer(server, s)
	firebreakv1.RegisterSecretServiceServer(server, s)
	firebreakv1.RegisterAuditServiceServer(server, s)
	firebreakv1.RegisterNetworkServiceServer(server, s)
	firebreakv1.RegisterUpkeepServiceServer(server, s)
	firebreakv1.RegisterDecoyServiceServer(server, s)
	meshv1.RegisterKeyServiceServer(server, s)
	meshv1.RegisterOutboundServiceServer(server, s)
}

const (
	defaultPageSize = 100
	// pageBytes ends a page early, so that it fits a default gRPC client.
	pageBytes = 2 << 20
)

type pageRequest interface {
	GetPageSize() uint32
	GetPageToken() string
}

// page lists the records below a prefix that keep accepts; a nil keep accepts all.
func page[T proto.Message](ctx context.Context, table state.Table[T], prefix state.Key, req pageRequest, keep func(T) bool) (records []T, next string, err error) {
	limit, size, last := int(cmp.Or(req.GetPageSize(), defaultPageSize)), 0, ""
	for entry, err := range table.List(ctx, prefix, req.GetPageToken()) {
		if err != nil {
			return nil, "", err
		}
		if keep != nil && !keep(entry.Record) {
			continue
		}
		if len(records) == limit || size > pageBytes {
			return records, last, nil
		}
		records, size, last = append(records, entry.Record), size+proto.Size(entry.Record), entry.Name
	}
	return records, "", nil
}

func failureOf(err error) *firebreakv1.Failure {
	s := status.Convert(err)
	return &firebreakv1.Failure{Code: uint32(s.Code()), Message: strings.ToValidUTF8(s.Message(), "?")}
}

// serially lets many goroutines send on one stream. A client that has gone misses the rest.
func serially[T any](send func(T) error) func(T) {
	var mu sync.Mutex
	return func(message T) {
		mu.Lock()
		defer mu.Unlock()
		_ = send(message)
	}
}

func isAgent(ctx context.Context) bool {
	return auth.From(ctx).Token.GetRole() == firebreakv1.Role_ROLE_AGENT
}

var errNoHeader = status.Error(codes.InvalidArgument, "the first message must be the header")
