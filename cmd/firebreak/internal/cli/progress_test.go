package cli

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/stats"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestProgressIsDrawnLateAndKeepsOutOfTheOutputsWay(t *testing.T) {
	// shown runs work on a terminal of some width, and returns what it is sent. ^ erases a line.
	shown := func(width int, work func(*app), args ...string) (text string) {
		synctest.Test(t, func(t *testing.T) {
			var screen strings.Builder
			a := &app{stdout: &screen, stderr: &screen, status: &statusLine{to: &screen, room: func() int { return width }}}
			cmd := &cobra.Command{Use: "export", RunE: func(*cobra.Command, []string) error { work(a); return nil }}
			cmd.Flags().StringP("output", "o", "", "")
			cmd.Flags().BoolVar(&a.json, "json", false, "")
			a.showProgress(cmd, "copying")
			testenv.Check(t, cmd.ParseFlags(args))
			testenv.Check(t, cmd.RunE(cmd, cmd.Flags().Args()))
			time.Sleep(time.Minute)
			text = strings.ReplaceAll(screen.String(), eraseLine, "^")
		})
		return text
	}
	brief := func(*app) { time.Sleep(quietTime - 1) }
	long := func(a *app) {
		time.Sleep(quietTime + 1)
		fmt.Fprint(a.stdout, "half")
		time.Sleep(redrawEvery)
		a.status.moved.HandleRPC(context.Background(), &stats.InPayload{Length: 3 << 20})
		fmt.Fprintln(a.stdout, " a line")
		time.Sleep(redrawEvery)
	}
	const bare = "half a line\n"
	for what, pair := range map[string][2]string{
		"brief work":        {shown(80, brief), ""},
		"long work":         {shown(80, long), "^| copying: 0s^" + bare + "^- copying: 0s, 3.0MiB^"},
		"a narrow terminal": {shown(6, long), "^| cop^" + bare + "^- cop^"},
		"in the background": {shown(0, long), bare},
		"with --json":       {shown(80, long, "--json"), bare},
		"to -o -":           {shown(80, long, "-o", "-"), bare},
		"to -":              {shown(80, long, "-"), bare},
	} {
		if pair[0] != pair[1] {
			t.Errorf("%s: got %q, want %q", what, pair[0], pair[1])
		}
	}
	reader, writer, err := os.Pipe()
	testenv.Check(t, err)
	defer reader.Close()
	defer writer.Close()
	if statusOn(writer) != nil {
		t.Error("a pipe is shown progress")
	}
}
