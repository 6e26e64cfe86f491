package audit

import (
	"context"
	"maps"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// A monitor is a fake, so that it can be away.
type monitor struct {
	away atomic.Bool

	mu     sync.Mutex
	events []*firebreakv1.Event
}

func (m *monitor) Ingest(_ context.Context, req *meshv1.IngestRequest, _ ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	if m.away.Load() {
		return nil, status.Error(codes.Unavailable, "away")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.events = append(m.events, req.GetEvents()...)
	return &meshv1.IngestResponse{}, nil
}

func TestACallThatCannotBeRecordedIsRefusedUnlessItRestrains(t *testing.T) {
	m := &monitor{}
	m.away.Store(true)
	events, err := spool.Open(t.TempDir(), spool.Options{Quota: 1 << 20, StallAfter: time.Hour}, m)
	testenv.Check(t, err)
	defer events.Close()
	carriedOut := 0
	call := func(method string, req proto.Message) error {
		_, err := Recorder{events}.Unary(t.Context(), req, &grpc.UnaryServerInfo{FullMethod: method}, func(context.Context, any) (any, error) {
			carriedOut++
			return &emptypb.Empty{}, nil
		})
		return err
	}
	for i := 0; err == nil && i < 1000; i++ {
		err = call(firebreakv1.HaltService_Resume_FullMethodName, &firebreakv1.ResumeRequest{Reason: strings.Repeat("x", 15_000)})
	}
	resumes := carriedOut
	if status.Code(err) != codes.Unavailable || resumes == 0 {
		t.Fatalf("after %d calls: %v", resumes, err)
	}
	testenv.Check(t, call(firebreakv1.HaltService_Kill_FullMethodName, &firebreakv1.KillRequest{}))
	testenv.Check(t, call(firebreakv1.SandboxService_GetSandbox_FullMethodName, &firebreakv1.GetSandboxRequest{}))

	m.away.Store(false)
	testenv.Check(t, events.Flush(t.Context(), Of("").Tenant, ""))
	counts := map[string]int{}
	for _, e := range m.events {
		counts[e.GetKind()+" "+e.GetCall().GetMethod()]++
	}
	if want := map[string]int{"call Resume": resumes, "call.end Resume": resumes, "call Kill": 1, "call.end Kill": 1}; !maps.Equal(counts, want) {
		t.Errorf("the log has %v, want %v", counts, want)
	}
}

// filled gives each text or bytes in a message its field's name, between brackets.
func filled(m protoreflect.Message, depth int) protoreflect.Message {
	for i := range m.Descriptor().Fields().Len() {
		field := m.Descriptor().Fields().Get(i)
		name := "[" + string(field.Name()) + "]"
		var value protoreflect.Value
		switch {
		case field.IsMap():
			if field.MapValue().Kind() == protoreflect.StringKind && field.MapKey().Kind() == protoreflect.StringKind {
				m.Mutable(field).Map().Set(protoreflect.ValueOfString("key").MapKey(), protoreflect.ValueOfString(name))
			}
			continue
		case field.ContainingOneof() != nil && m.WhichOneof(field.ContainingOneof()) != nil:
			continue
		case field.Kind() == protoreflect.StringKind:
			value = protoreflect.ValueOfString(name)
		case field.Kind() == protoreflect.BytesKind:
			value = protoreflect.ValueOfBytes([]byte("\xff\xff\xff\xff\xff\xff")) // In base64, slashes.
		case field.Message() != nil && depth < 4 && field.Message().ParentFile().Package() != "google.protobuf":
			value = protoreflect.ValueOfMessage(filled(dynamicpb.NewMessage(field.Message()), depth+1))
		default:
			continue
		}
		if field.IsList() {
			m.Mutable(field).List().Append(value)
		} else {
			m.Set(field, value)
		}
	}
	return m
}

func TestNoAuditedCallLeavesASecretOrAFileInTheLog(t *testing.T) {
	private := regexp.MustCompile(`////|\[(secret|password|passphrase|\w*_key|value|url|text|variables|env|argv|args)\]`)
	audited := 0
	protoregistry.GlobalFiles.RangeFilesByPackage("firebreak.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			methods := file.Services().Get(i).Methods()
			for j := range methods.Len() {
				method := methods.Get(j)
				if rpc.AccessOf(string(method.FullName())).GetAudit() == firebreakv1.Audit_AUDIT_UNSPECIFIED {
					continue
				}
				audited++
				request := summary(filled(dynamicpb.NewMessage(method.Input()), 0).Interface(), isHarmless)
				reply := summary(filled(dynamicpb.NewMessage(method.Output()), 0).Interface(), isIdentifying)
				if request == "" || reply == "" || private.MatchString(request+reply) {
					t.Errorf("%s is recorded as %s and %s", method.Name(), request, reply)
				}
			}
		}
		return true
	})
	if got := summary(&firebreakv1.SetSecretRequest{Name: "db", Value: []byte("hunter2")}, isHarmless); audited < 30 || got != `{"name":"db"}` {
		t.Errorf("%d methods are audited, and a secret is recorded as %s", audited, got)
	}
}

func TestWhatSpansTenantsIsInThePlatformsLog(t *testing.T) {
	platform := auth.Caller{Tenant: "default", Token: &firebreakv1.Token{Role: firebreakv1.Role_ROLE_PLATFORM}}
	admin := auth.Caller{Tenant: "acme", Token: &firebreakv1.Token{Role: firebreakv1.Role_ROLE_ADMIN}}
	everything := &firebreakv1.KillRequest{Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Everything{Everything: true}}}
	for _, c := range []struct {
		caller auth.Caller
		method string
		req    proto.Message
		want   Log
	}{
		{platform, firebreakv1.TenantService_PurgeTenant_FullMethodName, nil, Platform},
		{platform, firebreakv1.HaltService_Kill_FullMethodName, everything, Platform},
		{platform, firebreakv1.HaltService_Kill_FullMethodName, &firebreakv1.KillRequest{}, Of("default")},
		{platform, firebreakv1.TenantService_CreateToken_FullMethodName, &firebreakv1.CreateTokenRequest{Role: firebreakv1.Role_ROLE_PLATFORM}, Platform},
		{admin, firebreakv1.HaltService_Kill_FullMethodName, everything, Of("acme")}, // No tenant can fill the platform's.
	} {
		if got, audited := logFor(c.caller, c.method, c.req); got != c.want || !audited {
			t.Errorf("%s %v goes to %v, want %v", c.method, c.req, got, c.want)
		}
	}
}
