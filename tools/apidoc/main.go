// Command apidoc turns what `buf build` writes, on standard input, into the reference page of the public API.
package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"slices"
	"strings"

	"buf.build/gen/go/bufbuild/protovalidate/protocolbuffers/go/buf/validate"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
)

const public = "firebreak.v1"

const introduction = "<!-- Generated from proto/firebreak/v1 by `make generate`. Do not edit. -->" + `

# API reference

The package is ` + "`" + public + "`" + `. [The API](../api.md) says how to connect. The platform role may call whatever any role but
` + "`oidc`" + ` may. Rules are [protovalidate](../../third_party/protovalidate/buf/validate/validate.proto)'s.

`

func main() {
	if err := run(); err != nil {
		log.Fatal("apidoc: ", err)
	}
}

func run() error {
	data, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	set := &descriptorpb.FileDescriptorSet{}
	if err := proto.Unmarshal(data, set); err != nil {
		return fmt.Errorf("standard input is not what `buf build` writes: %w", err)
	}
	files, err := protodesc.NewFiles(set)
	if err != nil {
		return err
	}
	if files.NumFilesByPackage(public) == 0 {
		return fmt.Errorf("standard input has nothing of %s", public)
	}
	_, err = os.Stdout.Write(render(files))
	return err
}

type descriptors[T any] interface {
	Len() int
	Get(int) T
}

func all[T any](list descriptors[T]) (items []T) {
	for i := range list.Len() {
		items = append(items, list.Get(i))
	}
	return items
}

func render(registry *protoregistry.Files) []byte {
	var files []protoreflect.FileDescriptor
	registry.RangeFilesByPackage(public, func(file protoreflect.FileDescriptor) bool {
		files = append(files, file)
		return true
	})
	slices.SortFunc(files, func(a, b protoreflect.FileDescriptor) int { return cmp.Compare(a.Path(), b.Path()) })
	page := bytes.NewBufferString(introduction + "| Service | Meaning |\n|---|---|\n")
	for _, file := range files {
		for _, service := range all(file.Services()) {
			fmt.Fprintf(page, "| %s | %s |\n", link(service), comment(service))
		}
	}
	for _, file := range files {
		fmt.Fprintf(page, "\n## %s\n", strings.TrimPrefix(file.Path(), "firebreak/v1/"))
		for _, service := range all(file.Services()) {
			heading(page, service, "| Method | Request | Response | Roles | Meaning |\n|---|---|---|---|---|\n")
			for _, m := range all(service.Methods()) {
				stream := map[bool]string{true: "stream of "}
				fmt.Fprintf(page, "| `%s` | %s%s | %s%s | %s | %s |\n", m.Name(), stream[m.IsStreamingClient()], link(m.Input()),
					stream[m.IsStreamingServer()], link(m.Output()), roles(m), comment(m))
			}
		}
		types(page, file.Messages(), file.Enums())
	}
	return page.Bytes()
}

func heading(page *bytes.Buffer, d protoreflect.Descriptor, table string) {
	fmt.Fprintf(page, "\n### %s\n\n", name(d))
	if text := comment(d); text != "" {
		page.WriteString(text + "\n\n")
	}
	page.WriteString(table)
}

func types(page *bytes.Buffer, messages protoreflect.MessageDescriptors, enums protoreflect.EnumDescriptors) {
	for _, message := range all(messages) {
		if message.IsMapEntry() {
			continue
		}
		table := "| Field | Type | Rules | Meaning |\n|---|---|---|---|\n"
		if message.Fields().Len() == 0 {
			table = "It has no fields.\n"
		}
		heading(page, message, table)
		for _, field := range all(message.Fields()) {
			fmt.Fprintf(page, "| `%s` | %s | %s | %s |\n", field.Name(), shape(field), rules(field), comment(field))
		}
		types(page, message.Messages(), message.Enums())
	}
	for _, enum := range all(enums) {
		heading(page, enum, "| Value | Meaning |\n|---|---|\n")
		for _, value := range all(enum.Values()) {
			fmt.Fprintf(page, "| `%s` | %s |\n", value.Name(), comment(value))
		}
	}
}

func name(d protoreflect.Descriptor) string {
	return strings.TrimPrefix(string(d.FullName()), public+".")
}

func link(d protoreflect.Descriptor) string {
	if d.ParentFile().Package() != public {
		return name(d)
	}
	return fmt.Sprintf("[%s](#%s)", name(d), strings.ToLower(strings.ReplaceAll(name(d), ".", "")))
}

var markupOrCode = regexp.MustCompile("`[^`]*`|[<*\\\\]")

// comment is one line, which stays in its cell of a table.
func comment(d protoreflect.Descriptor) string {
	place := d.ParentFile().SourceLocations().ByDescriptor(d)
	text := strings.Join(strings.Fields(place.LeadingComments+" "+place.TrailingComments), " ")
	text = markupOrCode.ReplaceAllStringFunc(text, func(match string) string {
		if len(match) > 1 {
			return match
		}
		return `\` + match
	})
	return strings.ReplaceAll(text, "|", `\|`)
}

func roles(method protoreflect.MethodDescriptor) string {
	access, _ := proto.GetExtension(method.Options(), firebreakv1.E_Access).(*firebreakv1.Access)
	var words []string
	for _, role := range access.GetRoles() {
		words = append(words, strings.ToLower(strings.TrimPrefix(role.String(), "ROLE_")))
	}
	text := cmp.Or(strings.Join(words, ", "), "None")
	if access.GetAudit() != firebreakv1.Audit_AUDIT_UNSPECIFIED {
		text += "; audited"
	}
	return text
}

func shape(field protoreflect.FieldDescriptor) string {
	switch oneof := field.ContainingOneof(); {
	case field.IsMap():
		return "map of " + kind(field.MapKey()) + " to " + kind(field.MapValue())
	case field.IsList():
		return "list of " + kind(field)
	case field.HasOptionalKeyword():
		return "optional " + kind(field)
	case oneof != nil:
		return fmt.Sprintf("%s, as the one `%s`", kind(field), oneof.Name())
	}
	return kind(field)
}

func kind(field protoreflect.FieldDescriptor) string {
	switch {
	case field.Message() != nil:
		return link(field.Message())
	case field.Enum() != nil:
		return link(field.Enum())
	}
	return field.Kind().String()
}

func rules(field protoreflect.FieldDescriptor) string {
	own, _ := proto.GetExtension(field.Options(), validate.E_Field).(*validate.FieldRules)
	return strings.ReplaceAll(strings.Join(flatten("", own.ProtoReflect()), ", "), "|", `\|`)
}

// flatten goes in the order of the fields, since protobuf's own text is unstable on purpose.
func flatten(prefix string, m protoreflect.Message) (parts []string) {
	for _, field := range all(m.Descriptor().Fields()) {
		if !m.Has(field) {
			continue
		}
		values := []protoreflect.Value{m.Get(field)}
		if field.IsList() {
			values = all(values[0].List())
		}
		for _, value := range values {
			text := value.String()
			if field.Enum() != nil {
				text = string(field.Enum().Values().ByNumber(value.Enum()).Name())
			} else if field.Message() != nil {
				d, isDuration := value.Message().Interface().(*durationpb.Duration)
				if !isDuration {
					inner := prefix + string(field.Name()) + "."
					if field.ContainingOneof() != nil && field.ContainingOneof().Name() == "type" { // The table has that.
						inner = prefix
					}
					parts = append(parts, flatten(inner, value.Message())...)
					continue
				}
				text = d.AsDuration().String()
			}
			parts = append(parts, fmt.Sprintf("`%s%s: %s`", prefix, field.Name(), plain.Line(text)))
		}
	}
	return parts
}
