package policy

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/ext"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Treat is what a Rule makes of the requests that it matches.
type Treat string

// The treatments.
const (
	TreatRead     Treat = "read"
	TreatMutating Treat = "mutating"
	TreatHold     Treat = Treat(Hold)
	TreatDeny     Treat = Treat(Deny)
)

// maxRuleCost bounds one evaluation, in CEL's own units.
const maxRuleCost = 1_000_000

// A Rule refines what counts as mutating, by a CEL expression over a request.
type Rule struct {
	Treat              Treat
	program            cel.Program
	usesBody, usesPath bool
}

var ruleEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	pairs := cel.MapType(cel.StringType, cel.StringType)
	return cel.NewEnv(ext.Strings(),
		cel.Variable("method", cel.StringType), cel.Variable("scheme", cel.StringType), cel.Variable("host", cel.StringType),
		cel.Variable("port", cel.IntType), cel.Variable("path", cel.StringType), cel.Variable("query", cel.StringType),
		cel.Variable("headers", pairs), cel.Variable("body", cel.StringType))
})

// NewRule compiles one.
func NewRule(when string, treat Treat) (Rule, error) {
	if !slices.Contains([]Treat{TreatRead, TreatMutating, TreatHold, TreatDeny}, treat) {
		return Rule{}, fmt.Errorf("treat is %q, not read, mutating, hold or deny", treat)
	}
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
	rule := Rule{Treat: treat}
	for _, reference := range tree.NativeRep().ReferenceMap() {
		rule.usesBody, rule.usesPath = rule.usesBody || reference.Name == "body", rule.usesPath || reference.Name == "path"
	}
	rule.program, err = env.Program(tree, cel.CostLimit(maxRuleCost), cel.EvalOptions(cel.OptOptimize, cel.OptPartialEval))
	return rule, err
}

func (r Rule) stops() bool { return r.Treat == TreatHold || r.Treat == TreatDeny }

// NeedsBody reports whether judging a channel's requests takes their bodies.
func (e *Engagement) NeedsBody(channel Channel) bool {
	return slices.ContainsFunc(e.Channels[channel].Rules, func(r Rule) bool { return r.usesBody })
}

// matches errs on the strict side: a rule that eases must hold for all that a request could be, and
// any other for some of it.
func (r Rule) matches(f Flow, paths []scope.Path) (matched bool, err error) {
	eases := r.Treat == TreatRead
	values := variablesOf(f)
	var unknown []*cel.AttributePatternType
	if r.usesBody && (!f.Whole || f.Request.Fields.Get("Content-Encoding") != "") {
		unknown = append(unknown, cel.AttributePattern("body"))
	}
	if r.usesPath && slices.ContainsFunc(paths, func(p scope.Path) bool { return !p.Known() }) {
		unknown, paths = append(unknown, cel.AttributePattern("path")), nil
	}
	holds := func(path string) bool {
		values["path"] = path
		input, failed := cel.PartialVars(values, unknown...)
		if failed != nil {
			err = failed
			return false
		}
		result, _, failed := r.program.Eval(input)
		if failed != nil {
			err = failed
			return false
		}
		if answer, known := result.Value().(bool); known {
			return answer
		}
		return !eases
	}
	switch {
	case !r.usesPath || paths == nil:
		matched = holds("")
	case eases:
		matched = !slices.ContainsFunc(paths, func(p scope.Path) bool { return !p.All(holds) })
	default:
		matched = slices.ContainsFunc(paths, func(p scope.Path) bool { return p.Any(holds) })
	}
	return matched, err
}

func variablesOf(f Flow) map[string]any {
	headers := map[string]string{}
	for _, field := range f.Request.Fields {
		name := strings.ToLower(field.Name)
		if earlier, repeated := headers[name]; repeated {
			headers[name] = earlier + ", " + field.Value
		} else {
			headers[name] = field.Value
		}
	}
	_, query := f.Request.PathAndQuery()
	pairs := strings.Split(query, "&")
	for i, pair := range pairs {
		if decoded, err := url.QueryUnescape(pair); err == nil {
			pairs[i] = decoded
		}
	}
	subject := SubjectOf(f, Decision{})
	return map[string]any{
		"method": f.Request.Method, "scheme": subject.Scheme(), "host": subject.Host, "port": int64(f.Port),
		"query": strings.Join(pairs, "&"), "headers": headers, "body": string(f.Bytes),
	}
}
