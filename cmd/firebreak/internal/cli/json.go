package cli

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/firebreak-dev/firebreak/internal/plain"
)

// An object is a JSON object that keeps its order.
type object []member

type member struct {
	name  string
	value any
}

func (o object) MarshalJSON() ([]byte, error) {
	out := []byte{'{'}
	for i, m := range o {
		value, err := json.Marshal(m.value)
		if err != nil {
			return nil, err
		}
		if i > 0 {
			out = append(out, ',')
		}
		out = fmt.Appendf(out, "%q:%s", m.name, value)
	}
	return append(out, '}'), nil
}

// writeJSON writes one line, which is safe on a terminal too.
func writeJSON(w io.Writer, value any) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	var line bytes.Buffer
	for _, c := range string(encoded) {
		if plain.Unsafe(c) {
			fmt.Fprintf(&line, `\u%04x`, c)
		} else {
			line.WriteRune(c)
		}
	}
	line.WriteByte('\n')
	_, err = line.WriteTo(w)
	return err
}

// describe turns a resource into what scripts expect, where protojson would not: an id on every
// object, numbers as numbers, and states as plain words.
func describe(resource proto.Message) object {
	o := fieldsOf(resource.ProtoReflect())
	if o[0].name == "name" || o[0].name == "name_base64" {
		o = append(object{{"id", o[0].value}}, o...)
	}
	return o
}

func fieldsOf(m protoreflect.Message) object {
	var o object
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name, value := string(field.Name()), m.Get(field)
		switch {
		case field.HasPresence() && !m.Has(field):
		case field.IsList():
			items := make([]any, value.List().Len())
			for i := range items {
				items[i] = valueOf(field, value.List().Get(i))
			}
			o = append(o, member{name, items})
		case field.IsMap():
			pairs := map[string]any{}
			for key, item := range value.Map().Range {
				pairs[key.String()] = valueOf(field.MapValue(), item)
			}
			o = append(o, member{name, pairs})
		case field.Kind() == protoreflect.BytesKind:
			o = append(o, bytesMember(name, value.Bytes()))
		default:
			o = append(o, member{name, valueOf(field, value)})
		}
	}
	return o
}

// bytesMember gives text as it is, and anything else under another name, so that neither is
// mistaken for the other.
func bytesMember(name string, data []byte) member {
	if utf8.Valid(data) {
		return member{name, string(data)}
	}
	return member{name + "_base64", base64.StdEncoding.EncodeToString(data)}
}

func valueOf(field protoreflect.FieldDescriptor, value protoreflect.Value) any {
	switch {
	case field.Enum() != nil:
		return enumWord(field.Enum(), value.Enum())
	case field.Message() == nil:
		return value.Interface()
	}
	if at, ok := value.Message().Interface().(*timestamppb.Timestamp); ok {
		return at.AsTime()
	}
	return fieldsOf(value.Message())
}

// word turns COMMAND_STATE_TIMED_OUT into "timed_out", and an unspecified value into "".
func word(e protoreflect.Enum) string { return enumWord(e.Descriptor(), e.Number()) }

func enumWord(enum protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	value := enum.Values().ByNumber(number)
	if value == nil {
		return fmt.Sprint(number) // From a later server.
	}
	if number == 0 {
		return ""
	}
	prefix := strings.TrimSuffix(string(enum.Values().Get(0).Name()), "UNSPECIFIED")
	return strings.ToLower(strings.TrimPrefix(string(value.Name()), prefix))
}
