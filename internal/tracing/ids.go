package tracing

import (
	"regexp"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

var (
	// These fields are all that is ever read of a message.
	idFields  = []protoreflect.Name{"id", "tenant", "engagement", "sandbox", "snapshot", "hold", "node"}
	idPattern = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,62}$`)
)

// Identify gives a span the ids in a message, such as firebreak.sandbox. It looks one level down too, into a field
// that is the thing itself. kind is what the message's own id is the id of.
func Identify(span trace.Span, kind string, message any) {
	if m, ok := message.(proto.Message); ok && span.IsRecording() {
		identify(span, kind, m.ProtoReflect(), true)
	}
}

func identify(span trace.Span, kind string, m protoreflect.Message, descend bool) {
	for _, name := range idFields {
		field, key := m.Descriptor().Fields().ByName(name), string(name)
		if field == nil || field.Cardinality() == protoreflect.Repeated || !m.Has(field) {
			continue
		}
		if name == "id" {
			key = kind
		}
		if field.Kind() == protoreflect.MessageKind && descend {
			identify(span, key, m.Get(field).Message(), false)
		} else if field.Kind() == protoreflect.StringKind && idPattern.MatchString(m.Get(field).String()) {
			span.SetAttributes(attribute.String("firebreak."+key, m.Get(field).String()))
		}
	}
}
