package handoff

import (
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/tracing"
	"github.com/firebreak-dev/firebreak/internal/tracing/tracingtest"
)

func TestAnAttachmentIsPartOfItsCreatesTrace(t *testing.T) {
	testenv.NeedRoot(t)
	spans, path, sent := tracingtest.Record(t), "@"+t.TempDir(), &meshv1.Attachment{Tenant: "acme", Sandbox: "sb-1"}
	listener, err := Listen(path)
	testenv.Check(t, err)
	defer listener.Close()
	ctx, create := tracing.Begin(t.Context(), "create")
	go func() {
		if link, err := Send(ctx, path, sent, Files{os.Stdin, os.Stdin}); err == nil {
			link.Close()
		}
	}()
	conn, err := listener.AcceptUnix()
	testenv.Check(t, err)
	link, who, files, err := Receive(conn)
	testenv.Check(t, err)
	defer files.Close()
	defer link.Close()
	link.Answer(nil)
	span := spans.Named("attach", 1)[0]
	if span.Parent().SpanID() != create.SpanContext().SpanID() || !strings.Contains(tracingtest.Text(span), "firebreak.sandbox=sb-1") || !proto.Equal(who, sent) {
		t.Errorf("%v came as %v, in %s", sent, who, tracingtest.Text(span))
	}
}
