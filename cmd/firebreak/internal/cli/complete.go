package cli

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
)

const (
	// completionTime is how long Tab may wait for a cluster.
	completionTime = 5 * time.Second
	// maxConsidered bounds the names that one Tab looks through.
	maxConsidered = 2000
	maxNameBytes  = 1024
)

// inert is what no shell, terminal or flag parser acts on. Shells' completion scripts evaluate the line, and
// guests name files, so any other name is left out rather than quoted.
var inert = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.:/@+-]*$`)

// addCompletionCommand is cobra's, with help that is about us.
func addCompletionCommand(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	cmd, _, _ := root.Find([]string{"completion"})
	cmd.Short, cmd.Long = "Print a script with which a shell completes commands, flags, ids and names", ""
	for _, shell := range cmd.Commands() {
		shell.Short, shell.Long = "Print the script for "+shell.Name(), ""
		if shell.Name() == "bash" {
			shell.Short += ", which needs the package bash-completion"
		}
	}
}

// A typing is a command line so far.
type typing struct {
	cmd  *cobra.Command
	args []string
	word string
}

func (t typing) flag(name string) string {
	if flag := t.cmd.Flag(name); flag != nil {
		return flag.Value.String()
	}
	return ""
}

// A source offers names until it is told to stop. One that fails offers none.
type source func(ctx context.Context, a *app, t typing, offer func(string) bool)

var (
	// A flag in a usage line, with its value.
	usageFlag = regexp.MustCompile(` \[?--?[a-z][\w-]*( [A-Z]+(\.\.\.)?)?( \|[^\]]*)?\]?| \[flags\]|\[?-- `)
	// Those arguments are the client's own files, which the shell completes.
	localArgument = regexp.MustCompile(`^(FILE|DIR|SOURCE|DEST)$`)
)

// argumentsOf returns the words that stand for a command's arguments in its usage line.
func argumentsOf(cmd *cobra.Command) []string {
	return strings.Fields(usageFlag.ReplaceAllString(cmd.Use, " "))[1:]
}

func (a *app) addCompletions(cmd *cobra.Command) {
	for name, from := range flagSources {
		if cmd.Flags().Lookup(name) != nil || cmd.PersistentFlags().Lookup(name) != nil {
			// It fails only for a parent's flag, which has its own.
			_ = cmd.RegisterFlagCompletionFunc(name, func(cmd *cobra.Command, args []string, word string) ([]string, cobra.ShellCompDirective) {
				return a.complete(from, typing{cmd, args, word})
			})
		}
	}
	if !cmd.HasSubCommands() {
		cmd.ValidArgsFunction = a.completeArgument
	}
}

func (a *app) completeArgument(cmd *cobra.Command, args []string, word string) ([]string, cobra.ShellCompDirective) {
	arguments := argumentsOf(cmd)
	if len(arguments) == 0 || (len(args) >= len(arguments) && !strings.Contains(arguments[len(arguments)-1], "...")) {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	argument := strings.Trim(arguments[min(len(args), len(arguments)-1)], "[].")
	noun, _, _ := strings.Cut(pathOf(cmd), " ")
	from := argumentSources[noun+" "+argument]
	switch {
	case pathOf(cmd) == "sandbox cp" && strings.HasPrefix(word, "sb-"):
		from = guestPaths
	case localArgument.MatchString(argument):
		return nil, cobra.ShellCompDirectiveDefault
	case strings.Contains(argument, "|") && argument == strings.ToLower(argument):
		from = words(strings.Split(argument, "|")...)
	case from == nil || slices.Contains([]string{"create", "build", "token"}, cmd.Name()): // These take a new name.
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return a.complete(from, typing{cmd, args, word})
}

func (a *app) complete(from source, t typing) (names []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(t.cmd.Context(), completionTime)
	defer cancel()
	directive, considered := cobra.ShellCompDirectiveNoFileComp, 0
	from(ctx, a, t, func(name string) bool {
		if strings.HasPrefix(name, t.word) && len(name) <= maxNameBytes && inert.MatchString(name) {
			if names = append(names, name); strings.HasSuffix(name, "/") {
				directive |= cobra.ShellCompDirectiveNoSpace
			}
		}
		considered++
		return considered < maxConsidered
	})
	return names, directive
}
