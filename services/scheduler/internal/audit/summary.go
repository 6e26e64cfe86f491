package audit

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
)

const maxSummaryBytes = 16 << 10

// isHarmless leaves out what may hold a secret: files, bytes, an image's variables and set-up commands.
func isHarmless(field protoreflect.FieldDescriptor) bool {
	options, _ := field.Options().(*descriptorpb.FieldOptions)
	return !options.GetDebugRedact() && field.Kind() != protoreflect.BytesKind && !slices.Contains([]protoreflect.Name{"file", "config", "setup"}, field.Name())
}

// isIdentifying keeps only what names a reply's object.
func isIdentifying(field protoreflect.FieldDescriptor) bool {
	if field.Message() != nil {
		return field.Cardinality() != protoreflect.Repeated
	}
	return slices.Contains([]protoreflect.Name{"id", "name", "policy_version", "version"}, field.Name())
}

// summary returns in JSON the fields of a message that keep accepts.
func summary(value any, keep func(protoreflect.FieldDescriptor) bool) string {
	message, ok := value.(proto.Message)
	if !ok {
		return ""
	}
	spaced, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(selected(message.ProtoReflect(), keep).Interface())
	var text bytes.Buffer
	if err != nil || json.Compact(&text, spaced) != nil {
		return ""
	}
	if text.Len() > maxSummaryBytes {
		return fmt.Sprintf(`{"omitted_bytes":%d,"sha256":"%x"}`, text.Len(), sha256.Sum256(text.Bytes()))
	}
	return text.String()
}

func selected(from protoreflect.Message, keep func(protoreflect.FieldDescriptor) bool) protoreflect.Message {
	to := from.New()
	from.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case !keep(field):
		case field.IsMap() && field.MapValue().Kind() != protoreflect.StringKind:
		case field.IsMap() || field.Message() == nil:
			to.Set(field, value)
		case field.IsList():
			for i := range value.List().Len() {
				to.Mutable(field).List().Append(protoreflect.ValueOfMessage(selected(value.List().Get(i).Message(), keep)))
			}
		default:
			if part := selected(value.Message(), keep); proto.Size(part.Interface()) > 0 {
				to.Set(field, protoreflect.ValueOfMessage(part))
			}
		}
		return true
	})
	return to
}
