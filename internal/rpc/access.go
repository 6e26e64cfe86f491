package rpc

import (
	"context"
	"crypto/x509"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// AccessOf returns who may call "/package.Service/Method". For a method with no rule, that is nobody.
func AccessOf(method string) *firebreakv1.Access {
	name := protoreflect.FullName(strings.ReplaceAll(strings.TrimPrefix(method, "/"), "/", "."))
	descriptor, err := protoregistry.GlobalFiles.FindDescriptorByName(name)
	if err != nil {
		return nil
	}
	access, _ := proto.GetExtension(descriptor.Options(), firebreakv1.E_Access).(*firebreakv1.Access)
	return access
}

// IsHealth reports whether a method belongs to gRPC's health service.
func IsHealth(method string) bool { return strings.HasPrefix(method, "/grpc.health.v1.") }

// IsReflection reports whether a method belongs to gRPC's reflection service.
func IsReflection(method string) bool { return strings.HasPrefix(method, "/grpc.reflection.") }

// Peer returns the mesh member that made a call.
func Peer(ctx context.Context) (pki.Identity, error) {
	if cert := PeerCertificate(ctx); cert != nil {
		if id, err := pki.IdentityOf(cert); err == nil {
			return id, nil
		}
	}
	return pki.Identity{}, status.Error(codes.Unauthenticated, "a mesh certificate is required")
}

// PeerCertificate returns the certificate that the caller showed when it connected, or nil.
func PeerCertificate(ctx context.Context) *x509.Certificate {
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok && len(info.State.VerifiedChains) > 0 {
			return info.State.VerifiedChains[0][0]
		}
	}
	return nil
}

// AuthorizeService admits the services that a method lists.
func AuthorizeService(ctx context.Context, method string) (context.Context, error) {
	id, err := Peer(ctx)
	if err != nil {
		return nil, err
	}
	service := firebreakv1.Service(firebreakv1.Service_value["SERVICE_"+strings.ToUpper(string(id.Role))])
	if !IsHealth(method) && !IsReflection(method) && !slices.Contains(AccessOf(method).GetServices(), service) {
		return nil, status.Errorf(codes.PermissionDenied, "the %s may not call %s", id.Role, method)
	}
	return ctx, nil
}

const (
	// TenantHeader picks a tenant: on the public API for a platform token, and in the mesh for the
	// scheduler, which has checked the caller.
	TenantHeader = "firebreak-tenant"
	actorHeader  = "firebreak-actor"
	// RoleHeader tells the listener the role of the token that posts a message.
	RoleHeader = "firebreak-role"
	// VMHeader tells a host which of a sandbox's VMs a command or a file is for.
	VMHeader = "firebreak-vm"
)

// OnBehalfOf marks outgoing mesh calls as made for a token in a tenant.
func OnBehalfOf(ctx context.Context, tenant, actor string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, TenantHeader, tenant, actorHeader, actor)
}

// OnwardActor returns the token that OnBehalfOf put in a context, or "".
func OnwardActor(ctx context.Context) string {
	headers, _ := metadata.FromOutgoingContext(ctx)
	return strings.Join(headers.Get(actorHeader), "")
}

// Tenant returns the tenant that an incoming call names.
func Tenant(ctx context.Context) string { return Header(ctx, TenantHeader) }

// Actor returns the token that an incoming mesh call was made for.
func Actor(ctx context.Context) string { return Header(ctx, actorHeader) }

// Header returns an incoming call's header, or "" unless it has exactly one of that name.
func Header(ctx context.Context, name string) string {
	if values := metadata.ValueFromIncomingContext(ctx, name); len(values) == 1 {
		return values[0]
	}
	return ""
}
