package timeline

import (
	"iter"
	"strconv"
	"strings"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// words yields the runs of letters and digits in a text, in lower case.
func words(text string) iter.Seq[string] {
	return strings.FieldsFuncSeq(strings.ToLower(text), func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
}

// texts shows visit each text of an event that can be searched.
func texts(e *firebreakv1.Event, visit func(string)) {
	for _, text := range [...]string{
		e.GetKind(), e.GetBranch(), e.GetSandbox(), e.GetReplica(), e.GetProducer(), e.GetActor(), e.GetVerdict(), e.GetDestination(), e.GetChannel(), e.GetReason(),
	} {
		visit(text)
	}
	for _, exchange := range e.GetServing() {
		visit(exchange)
	}
	if status := e.GetExchange().GetStatus(); status != 0 {
		visit(strconv.Itoa(int(status)))
	}
	event := e.ProtoReflect()
	if field := event.WhichOneof(detail); field != nil {
		textsOf(field, event.Get(field), visit)
	}
}

var detail = (*firebreakv1.Event)(nil).ProtoReflect().Descriptor().Oneofs().ByName("detail")

func textsOf(field protoreflect.FieldDescriptor, value protoreflect.Value, visit func(string)) {
	one := func(value protoreflect.Value) {
		if field.Kind() == protoreflect.StringKind {
			visit(value.String())
			return
		}
		value.Message().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
			textsOf(field, value, visit)
			return true
		})
	}
	switch {
	case field.IsMap() || field.Kind() != protoreflect.StringKind && field.Kind() != protoreflect.MessageKind:
	case field.IsList():
		for list, i := value.List(), 0; i < list.Len(); i++ {
			one(list.Get(i))
		}
	default:
		one(value)
	}
}

// kinds yields a kind and each that selects it too: "command.start", then "command".
func kinds(kind string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(kind) {
			dot := strings.LastIndexByte(kind, '.')
			if dot < 0 {
				return
			}
			kind = kind[:dot]
		}
	}
}
