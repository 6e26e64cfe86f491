package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// onPaths is a command whose arguments are each ID:PATH.
func (a *app) onPaths(use, short, example string, least, most int, run func(context.Context, *firebreak.Client, []firebreak.Path) error) *cobra.Command {
	var user string
	cmd := a.call(use, short, least, most, func(ctx context.Context, client *firebreak.Client, args []string) error {
		var paths []firebreak.Path
		for _, arg := range args {
			match := remotePath.FindStringSubmatch(arg)
			if match == nil {
				return fmt.Errorf("%q is not a path in a sandbox, as ID:PATH", arg)
			}
			paths = append(paths, firebreak.Path{Sandbox: match[1], Path: match[2], User: user})
		}
		return run(ctx, client, paths)
	})
	cmd.Example = "  firebreak sandbox " + example
	cmd.Flags().StringVarP(&user, "user", "u", "", "who does it in the sandbox (default root)")
	return cmd
}

func (a *app) ls() *cobra.Command {
	return a.onPaths("ls ID:PATH", "List a directory", "ls $ID:/tmp", 1, 1, func(ctx context.Context, client *firebreak.Client, paths []firebreak.Path) error {
		paths[0].Path = cmp.Or(paths[0].Path, ".")
		return list(a, client.ListFiles(ctx, paths[0]), "TYPE MODE OWNER SIZE MODIFIED NAME", func(e *firebreakv1.FileEntry) []string {
			return []string{
				word(e.GetType()), fmt.Sprintf("%04o", e.GetMode()), fmt.Sprint(e.GetUid(), ":", e.GetGid()), strconv.FormatUint(e.GetSize(), 10),
				when(e.GetModifyTime()), joinParts([]string{string(e.GetName()), labelled("->", string(e.GetTarget()))}),
			}
		})
	})
}

func (a *app) stat() *cobra.Command {
	var follow bool
	cmd := a.onPaths("stat ID:PATH", "Describe a file", "stat $ID:/scan.xml", 1, 1, func(ctx context.Context, client *firebreak.Client, paths []firebreak.Path) error {
		e, err := client.StatFile(ctx, paths[0], follow)
		if err != nil {
			return err
		}
		return a.result(e, details("name", string(e.GetName()), "type", word(e.GetType()), "target", string(e.GetTarget()), "size", strconv.FormatUint(e.GetSize(), 10),
			"mode", fmt.Sprintf("%04o", e.GetMode()), "owner", fmt.Sprint(e.GetUid(), ":", e.GetGid()), "modified", when(e.GetModifyTime()))...)
	})
	cmd.Flags().BoolVarP(&follow, "follow", "L", false, "describe what a symbolic link leads to")
	return cmd
}

func (a *app) mv() *cobra.Command {
	return a.onPaths("mv ID:PATH ID:PATH", "Rename a file or directory", "mv $ID:/scan.xml $ID:/old/scan.xml", 2, 2, func(ctx context.Context, client *firebreak.Client, paths []firebreak.Path) error {
		if paths[0].Sandbox != paths[1].Sandbox {
			return errors.New("both paths must be in one sandbox; use `sandbox cp` between two")
		}
		if err := client.MoveFile(ctx, paths[0], paths[1].Path); err != nil {
			return err
		}
		return a.result(object{{"id", paths[1].Path}, {"source", paths[0].Path}})
	})
}

func (a *app) rm() *cobra.Command {
	req := &firebreakv1.RemoveFileRequest{}
	cmd := a.onPaths("rm ID:PATH...", "Remove files or directories", "rm -r $ID:/tmp/work", 1, many, func(ctx context.Context, client *firebreak.Client, paths []firebreak.Path) error {
		var errs []error
		for _, at := range paths {
			req.Sandbox, req.Path, req.User = at.Sandbox, at.Path, at.User
			_, err := client.Files.RemoveFile(ctx, req)
			if err == nil {
				err = a.result(object{{"id", at.Path}, {"state", "deleted"}})
			}
			errs = append(errs, err)
		}
		return errors.Join(errs...)
	})
	cmd.Flags().BoolVarP(&req.Recursive, "recursive", "r", false, "a directory with all that is in it")
	cmd.Flags().BoolVarP(&req.AllowMissing, "force", "f", false, "a missing path is no error")
	return cmd
}
