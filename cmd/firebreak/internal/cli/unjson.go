package cli

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// maxEventLine is above the largest event, with each of its bytes escaped.
const maxEventLine = 64 << 20

// printedEvents reads back what `events --json` wrote. PowerShell redirects it as UTF-16.
func printedEvents(name string, r io.Reader) iter.Seq2[*firebreakv1.Event, error] {
	return func(yield func(*firebreakv1.Event, error) bool) {
		in := bufio.NewReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
		for n, more := 1, true; more; n++ {
			line, err := readLine(in)
			if more = !errors.Is(err, io.EOF); more && err != nil {
				yield(nil, fmt.Errorf("%s:%d: %w", name, n, err))
				return
			}
			if len(bytes.TrimSpace(line)) == 0 {
				continue
			}
			e := &firebreakv1.Event{}
			if err = readFields(line, e.ProtoReflect()); err == nil && (e.GetId() == 0 || e.GetKind() == "") {
				err = errors.New("it has no id or no kind")
			}
			if err != nil {
				yield(nil, fmt.Errorf("%s:%d: this is not an event as `firebreak events --json` prints it, one a line: %w", name, n, err))
				return
			}
			if !yield(e, nil) {
				return
			}
		}
	}
}

// readLine does without a Scanner, which would search a long line again after each read.
func readLine(in *bufio.Reader) (line []byte, err error) {
	for len(line) <= maxEventLine {
		piece, err := in.ReadSlice('\n')
		if line = append(line, piece...); !errors.Is(err, bufio.ErrBufferFull) {
			return line, err
		}
	}
	return nil, fmt.Errorf("the line is longer than %d MiB", maxEventLine>>20)
}

// readFields undoes fieldsOf. It skips the fields of later versions.
func readFields(text []byte, m protoreflect.Message) error {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(text, &members); err != nil {
		return err
	}
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name := string(field.Name())
		var err error
		if encoded := members[name+"_base64"]; encoded != nil && field.Kind() == protoreflect.BytesKind {
			var data []byte
			err = json.Unmarshal(encoded, &data)
			m.Set(field, protoreflect.ValueOfBytes(data))
		} else if text := members[name]; text != nil && string(text) != "null" {
			err = readField(text, m, field)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func readField(text []byte, m protoreflect.Message, field protoreflect.FieldDescriptor) error {
	switch {
	case field.IsList():
		var items []json.RawMessage
		err := json.Unmarshal(text, &items)
		for list, i := m.Mutable(field).List(), 0; err == nil && i < len(items); i++ {
			var value protoreflect.Value
			if value, err = readValue(items[i], field, list.NewElement()); err == nil {
				list.Append(value)
			}
		}
		return err
	case field.IsMap():
		var items map[string]json.RawMessage
		err := json.Unmarshal(text, &items)
		pairs := m.Mutable(field).Map()
		for key, item := range items {
			value, err := readValue(item, field.MapValue(), pairs.NewValue())
			if err != nil {
				return err
			}
			pairs.Set(protoreflect.ValueOfString(key).MapKey(), value)
		}
		return err
	}
	value, err := readValue(text, field, m.NewField(field))
	if err == nil {
		m.Set(field, value)
	}
	return err
}

// readValue undoes valueOf. blank is an empty value of the field's type.
func readValue(text []byte, field protoreflect.FieldDescriptor, blank protoreflect.Value) (protoreflect.Value, error) {
	switch typed := blank.Interface().(type) {
	case protoreflect.Message:
		if _, isTime := typed.Interface().(*timestamppb.Timestamp); isTime {
			var at time.Time
			err := json.Unmarshal(text, &at)
			return protoreflect.ValueOfMessage(timestamppb.New(at).ProtoReflect()), err
		}
		return blank, readFields(text, typed)
	case protoreflect.EnumNumber:
		word, err := readAs[string](text)
		for values, i := field.Enum().Values(), 0; i < values.Len(); i++ {
			if number := values.Get(i).Number(); enumWord(field.Enum(), number) == word.String() {
				return protoreflect.ValueOfEnum(number), err
			}
		}
		return blank, err
	case []byte:
		data, err := readAs[string](text)
		return protoreflect.ValueOfBytes([]byte(data.String())), err
	case bool:
		return readAs[bool](text)
	case int32:
		return readAs[int32](text)
	case int64:
		return readAs[int64](text)
	case uint32:
		return readAs[uint32](text)
	case uint64:
		return readAs[uint64](text)
	case float32:
		return readAs[float32](text)
	case float64:
		return readAs[float64](text)
	}
	return readAs[string](text)
}

func readAs[T any](text []byte) (protoreflect.Value, error) {
	var value T
	err := json.Unmarshal(text, &value)
	return protoreflect.ValueOf(value), err
}
