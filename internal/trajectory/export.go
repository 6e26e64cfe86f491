package trajectory

import (
	"encoding/base64"
	"encoding/hex"
	"fmt"

	tracev1 "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// ReadExport reads OTLP's ExportTraceServiceRequest, which is encoded as TracesData is.
func ReadExport(data []byte, isJSON bool) ([]Span, error) {
	if len(data) > MaxBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", MaxBytes>>20)
	}
	export := &tracev1.TracesData{}
	if !isJSON {
		left := maxValues
		if err := measure(export.ProtoReflect().Descriptor(), data, 0, &left); err != nil {
			return nil, err
		}
		err := proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, export)
		return spansOf(export), err
	}
	if _, err := parse(data, false); err != nil {
		return nil, err
	}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(data, export); err != nil {
		return nil, err
	}
	spans := spansOf(export)
	for _, s := range spans {
		// OTLP writes an id in hexadecimal, which has just been read as base64.
		if id, err := hex.DecodeString(base64.StdEncoding.EncodeToString(s.span.GetSpanId())); err == nil {
			s.span.SpanId = id
		}
	}
	return spans, nil
}

// measure applies a document's bounds to a message before it is decoded, when two bytes can become hundreds.
func measure(message protoreflect.MessageDescriptor, data []byte, depth int, left *int) error {
	if *left--; *left < 0 {
		return errValues
	} else if depth > maxDepth {
		return errDepth
	}
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			return fmt.Errorf("it is not protobuf: %w", protowire.ParseError(size))
		}
		if field := message.Fields().ByNumber(number); field != nil && kind == protowire.BytesType && field.Message() != nil {
			_, _, tag := protowire.ConsumeTag(data)
			inner, _ := protowire.ConsumeBytes(data[tag:])
			if err := measure(field.Message(), inner, depth+1, left); err != nil {
				return err
			}
		} else if field != nil && field.IsList() {
			*left--
		}
		data = data[size:]
	}
	if *left < 0 {
		return errValues
	}
	return nil
}
