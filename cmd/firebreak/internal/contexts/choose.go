package contexts

import (
	"cmp"
	"errors"
	"fmt"
)

// Settings are what the flags, or the variables, say of where to call.
type Settings struct{ Context, DataDir, Address, Token, CA, Tenant string }

// A Choice is where a command calls.
type Choice struct {
	// Name is the context's. With none, the SDK completes the rest from the data directory.
	Name string
	Context
	// Overruled is set if the variables are about another cluster than the flags chose, and so must not be read.
	Overruled bool
}

// Choose puts flags before variables, and those before the current context. A context's token goes to its
// own address alone, and a variable's only to a cluster that the variables name. It calls load only if the
// file has a say.
func Choose(flags, env Settings, load func() (*File, error)) (Choice, error) {
	if flags.DataDir != "" && cmp.Or(flags.Context, Dev) != Dev {
		return Choice{}, errors.New("--data-dir is for the local dev, and --context names another cluster; give one of them")
	}
	// named is the cluster that the variables are about, unless they have an address.
	named := env.Context
	if named == "" && env.DataDir != "" {
		named = Dev
	}
	name := flags.Context
	if name == "" && flags.DataDir != "" {
		name = Dev
	}
	var overruled bool
	if (name != "" && named != "" && name != named) || (flags.Context != "" && env.Address != "") {
		env, overruled = Settings{}, true
	}
	name = cmp.Or(name, named)
	plain := Choice{Context: Context{env.Address, env.Token, env.CA, cmp.Or(flags.Tenant, env.Tenant)}, Overruled: overruled}
	if name == Dev || (env.Address != "" && env.Token != "") {
		return plain, nil
	}

	f, err := load()
	if err != nil {
		return Choice{}, err
	}
	if name = cmp.Or(name, f.Current); name == Dev {
		return plain, nil
	}
	c, ok := f.Contexts[name]
	switch {
	case !ok:
		return Choice{}, unknown(name)
	case env.Address != "" && env.Address != c.Address:
		return Choice{}, fmt.Errorf("FIREBREAK_ADDR is not the address of the context %s, whose token goes nowhere else; set FIREBREAK_TOKEN too", name)
	case env.Token != "" && named == "":
		return Choice{}, fmt.Errorf("FIREBREAK_TOKEN may not be for the context %s; say which cluster it is for, with FIREBREAK_CONTEXT=%s, FIREBREAK_CONTEXT=dev or FIREBREAK_ADDR", name, name)
	}
	return Choice{name, Context{c.Address, cmp.Or(env.Token, c.Token), cmp.Or(env.CA, c.CA), cmp.Or(plain.Tenant, c.Tenant)}, overruled}, nil
}
