package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/contexts"
)

func (a *app) contexts() *cobra.Command {
	all := command("list", "List contexts, and mark the current one", 0, 0, func(context.Context, []string) error {
		f, err := contexts.Load(contexts.Path())
		if err != nil {
			return err
		}
		defer a.noteOverride(f.Current)
		table := tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0)
		if !a.json {
			fmt.Fprintln(table, "CURRENT\tNAME\tADDRESS\tTENANT")
		}
		for _, name := range contextNames(f) {
			if c := f.Contexts[name]; !a.json {
				fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", map[bool]string{true: "*"}[name == f.Current], name, brief(cmp.Or(c.Address, "-")), cmp.Or(c.Tenant, "-"))
			} else if err := a.result(contextObject(f, name)); err != nil {
				return err
			}
		}
		return table.Flush()
	})
	use := command("use NAME", "Make a context the current one; dev is the local `firebreak dev`", 1, 1, func(_ context.Context, args []string) error {
		err := a.changeContext(args[0], func(f *contexts.File) error { return f.Use(args[0]) })
		if err == nil {
			a.noteOverride(args[0])
		}
		return err
	})
	remove := command("delete NAME...", "Forget contexts; their tokens are not revoked", 1, many, func(_ context.Context, args []string) error {
		return a.deleteEach(args, func(name string) error {
			return contexts.Update(contexts.Path(), func(f *contexts.File) error { return f.Delete(name) })
		})
	})
	return group("context", "Name clusters, and switch between them", a.setContext(), use, all, remove)
}

func contextNames(f *contexts.File) []string {
	return append([]string{contexts.Dev}, slices.Sorted(maps.Keys(f.Contexts))...)
}

// contextObject never has the token.
func contextObject(f *contexts.File, name string) object {
	c := f.Contexts[name]
	return object{{"id", name}, {"current", name == f.Current}, {"address", c.Address}, {"tenant", c.Tenant}}
}

func (a *app) changeContext(name string, change func(*contexts.File) error) error {
	var changed *contexts.File
	err := contexts.Update(contexts.Path(), func(f *contexts.File) error {
		changed = f
		return change(f)
	})
	if err != nil {
		return err
	}
	return a.result(contextObject(changed, name))
}

// noteOverride says so if commands in this environment will not go where the current context leads.
func (a *app) noteOverride(current string) {
	choice, err := a.choose("")
	switch {
	case err != nil:
		a.note(err.Error())
	case cmp.Or(choice.Name, choice.Address, contexts.Dev) != current:
		a.note(fmt.Sprintf("flags and FIREBREAK_ variables win over the current context, and here they choose %s", cmp.Or(choice.Name, choice.Address, contexts.Dev)))
	}
}

func (a *app) setContext() *cobra.Command {
	var address, caFile, tokenFile string
	var cmd *cobra.Command
	cmd = command("set NAME", "Add a context, or replace the parts of one that are given", 1, 1, func(_ context.Context, args []string) (err error) {
		var change contexts.Change
		if cmd.Flags().Changed("address") {
			change.Address = &address
		}
		if a.given("tenant") {
			change.Tenant = &a.tenant
		}
		if cmd.Flags().Changed("ca") {
			if change.CA, err = readPart(caFile); err != nil {
				return err
			}
		}
		if cmd.Flags().Changed("token-file") {
			if change.Token, err = readPart(tokenFile); err != nil {
				return err
			}
		}
		return a.changeContext(args[0], func(f *contexts.File) error { return f.Set(args[0], change) })
	})
	cmd.Long = "Add a context, or replace the parts of one that are given; an empty value clears one. --tenant is kept too.\n" +
		"It does not become the current one. Another address needs the token again."
	flags := cmd.Flags()
	flags.StringVar(&address, "address", "", "the API's `HOST:PORT`, or several with commas")
	flags.StringVar(&caFile, "ca", "", "a PEM `FILE` with the cluster's CA, which is copied (default: the system's CAs)")
	flags.StringVar(&tokenFile, "token-file", "", "the `FILE` with the token, or \"-\" for standard input")
	return cmd
}

// readPart refuses an empty file, which a command that failed leaves in a pipe.
func readPart(path string) (*string, error) {
	if path == "" {
		return new(""), nil
	}
	data, err := readInput(path)
	text := strings.TrimSpace(string(data))
	if err == nil && text == "" {
		err = fmt.Errorf("read nothing from %q, so the context is as it was", path)
	}
	return &text, err
}
