package spec

import (
	"errors"
	"fmt"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/ext"
	"cel.dev/cel-go/interpreter"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// maxRuleCost bounds one evaluation, in CEL's own units.
const maxRuleCost = 250_000

// A Rule is a user's CEL expression over one event.
type Rule struct{ program cel.Program }

// Input has a rule's variables. The functions are called only for a rule that needs them.
type Input struct {
	Event          *firebreakv1.Event
	Host           string
	Port           uint16
	Sent, Received func() string
}

var ruleEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	registry, err := types.NewRegistry(&firebreakv1.Event{})
	// The details of events are in other files, which the registry does not follow by itself.
	protoregistry.GlobalFiles.RangeFilesByPackage("firebreak.v1", func(file protoreflect.FileDescriptor) bool {
		if err == nil {
			err = registry.RegisterDescriptor(file)
		}
		return err == nil
	})
	if err != nil {
		return nil, err
	}
	return cel.NewEnv(cel.CustomTypeAdapter(registry), cel.CustomTypeProvider(signed{registry}), ext.Strings(),
		cel.ASTValidators(cel.ValidateRegexLiterals(), cel.ValidateDurationLiterals(), cel.ValidateTimestampLiterals()),
		cel.Variable("event", cel.ObjectType("firebreak.v1.Event")), cel.Variable("host", cel.StringType), cel.Variable("port", cel.IntType),
		cel.Variable("sent", cel.StringType), cel.Variable("received", cel.StringType))
})

// signed makes an event's unsigned fields plain numbers. CEL would refuse "status == 200" otherwise.
type signed struct{ *types.Registry }

func (s signed) FindStructFieldType(message, name string) (*types.FieldType, bool) {
	field, found := s.Registry.FindStructFieldType(message, name)
	if !found || field.Type.Kind() != types.UintKind {
		return field, found
	}
	return &types.FieldType{Type: types.IntType, IsSet: field.IsSet, GetFrom: func(from any) (any, error) {
		value, err := field.GetFrom(from)
		if err != nil {
			return nil, err
		}
		return s.NativeToValue(value).ConvertToType(types.IntType), nil
	}}, true
}

// NewRule compiles one.
func NewRule(when string) (Rule, error) {
	env, err := ruleEnvironment()
	if err != nil {
		return Rule{}, err
	}
	tree, issues := env.Compile(when)
	if issues.Err() != nil {
		first := issues.Errors()[0]
		return Rule{}, fmt.Errorf("at character %d: %.200s", first.Location.Column()+1, first.Message)
	}
	if tree.OutputType() != cel.BoolType {
		return Rule{}, errors.New("the expression must be true or false")
	}
	program, err := env.Program(tree, cel.CostLimit(maxRuleCost), cel.EvalOptions(cel.OptOptimize))
	return Rule{program}, err
}

// Matches evaluates it.
func (r Rule) Matches(in *Input) (bool, error) {
	result, _, err := r.program.Eval(activation{in})
	if err != nil {
		return false, err
	}
	return result.Value() == true, nil
}

type activation struct{ *Input }

func (activation) Parent() interpreter.Activation { return nil }

func (a activation) ResolveName(name string) (any, bool) {
	switch name {
	case "event":
		return a.Event, true
	case "host":
		return a.Host, true
	case "port":
		return int64(a.Port), true
	case "sent":
		return a.Sent(), true
	case "received":
		return a.Received(), true
	}
	return nil, false
}
