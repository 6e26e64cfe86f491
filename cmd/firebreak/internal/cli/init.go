package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/starter"
	"github.com/firebreak-dev/firebreak/internal/engagement/schema"
)

func (a *app) initFile() *cobra.Command {
	var answers starter.Answers
	var path string
	cmd := command("init [NAME]", "Write a commented engagement file, and a schema for editors beside it", 0, 1, func(_ context.Context, args []string) error {
		if answers.Name = cmp.Or(strings.Join(args, ""), "first-test"); path != "-" {
			answers.Schema = schema.Filename
		}
		text, err := starter.Write(answers)
		if err != nil {
			return err
		}
		if path == "-" {
			_, err := io.WriteString(a.stdout, text)
			return err
		}
		if err := createFile(path, text); errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("%s exists, and is left as it is; remove it, or give another name with -o", path)
		} else if err != nil {
			return err
		}
		if err := createFile(filepath.Join(filepath.Dir(path), schema.Filename), schema.JSON); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if len(answers.Include) == 0 {
			a.note("nothing is in scope yet; list what you are authorised to test under scope.include")
		}
		return a.result(object{{"id", answers.Name}, {"file", path}}, "wrote "+path)
	})
	flags := cmd.Flags()
	flags.StringVarP(&path, "output", "o", "engagement.yaml", `the file to make, or "-" for standard output`)
	flags.StringArrayVar(&answers.Include, "include", nil, "a scope `RULE` to include; repeatable")
	flags.StringArrayVar(&answers.Exclude, "exclude", nil, "a scope `RULE` to exclude; repeatable")
	flags.StringVar(&answers.Expires, "expires", "8h", "a duration, or a time with its zone")
	flags.StringVar(&answers.AuthorizedBy, "authorized-by", "", "who allowed the test")
	return cmd
}

func (a *app) schema() *cobra.Command {
	return command("schema", "Print the JSON Schema of engagement files, for editors", 0, 0, func(context.Context, []string) error {
		return a.result(object{{"id", schema.Filename}, {"schema", json.RawMessage(schema.JSON)}}, strings.Split(strings.TrimSpace(schema.JSON), "\n")...)
	})
}
