package policy

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/ext"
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

// maxRuleCost bounds one evaluation, in CEL's own units. Once a rule has cost as much over a request's
// readings, it is not tried on the rest.
const maxRuleCost = 1_000_000

// maxEvaluations bounds the readings on which a rule is tried.
const maxEvaluations = 1024

// A Rule refines what counts as mutating, by a CEL expression over a request.
type Rule struct {
	Treat   Treat
	program cel.Program
	uses    map[string]bool // The variables in it.
}

var ruleEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	pairs := cel.MapType(cel.StringType, cel.StringType)
	return cel.NewEnv(ext.Strings(),
		cel.Variable("method", cel.StringType), cel.Variable("scheme", cel.StringType), cel.Variable("host", cel.StringType),
		cel.Variable("port", cel.IntType), cel.Variable("path", cel.StringType), cel.Variable("query", cel.StringType),
		cel.Variable("headers", pairs), cel.Variable("body", cel.StringType))
})

// NewRule compiles the CEL expression when.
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
	rule := Rule{Treat: treat, uses: map[string]bool{}}
	for _, reference := range tree.NativeRep().ReferenceMap() {
		rule.uses[reference.Name] = true
	}
	rule.program, err = env.Program(tree, cel.CostLimit(maxRuleCost), cel.EvalOptions(cel.OptOptimize, cel.OptPartialEval))
	return rule, err
}

func (r Rule) stops() bool { return r.Treat == TreatHold || r.Treat == TreatDeny }

// NeedsBody reports whether judging requests takes their bodies.
func (t *Terms) NeedsBody() bool {
	return slices.ContainsFunc(t.Rules, func(r Rule) bool { return r.uses["body"] })
}

// matches reports whether a rule may hold for some reading of a request, and whether it is sure to
// hold for all.
func (r Rule) matches(request readings) (may, sure bool, err error) {
	if r.program == nil {
		return false, false, errors.New("it was not compiled")
	}
	values, unknown := map[string]any{}, []*cel.AttributePatternType(nil)
	var varied []string
	count := 1
	for name, choices := range request {
		switch {
		case !r.uses[name]:
		case len(choices) == 0:
			unknown = append(unknown, cel.AttributePattern(name))
		default:
			varied, count = append(varied, name), count*len(choices)
		}
	}
	slices.Sort(varied)
	sure = true
	for i, cost := 0, uint64(0); i < count && (sure || !may); i++ {
		if cost > maxRuleCost || i == maxEvaluations {
			return true, false, nil
		}
		rest := i
		for _, name := range varied {
			values[name], rest = request[name][rest%len(request[name])], rest/len(request[name])
		}
		input, err := cel.PartialVars(values, unknown...)
		if err != nil {
			return false, false, err
		}
		result, details, err := r.program.Eval(input)
		if err != nil {
			return false, false, err
		}
		answer, known := result.Value().(bool)
		may, sure, cost = may || answer || !known, sure && answer, cost+*details.ActualCost()
	}
	return may, sure, nil
}
