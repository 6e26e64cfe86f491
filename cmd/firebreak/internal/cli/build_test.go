package cli

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/firebreak-dev/firebreak/internal/imagebuild"
	"github.com/firebreak-dev/firebreak/internal/plain"
)

func TestABuildsProgressIsShownAsText(t *testing.T) {
	const output = "a\\x1b[2Jb\nbooting\\a\n"
	for terminal, want := range map[bool]string{
		false: "reading\n" + output,
		true:  "\rreading: 0.0 of 4.0 MiB\rreading: 2.0 of 4.0 MiB\rreading: 4.0 of 4.0 MiB\n" + output,
	} {
		synctest.Test(t, func(t *testing.T) {
			var got strings.Builder
			m := &meter{to: &got, terminal: terminal, output: plain.Writer{To: &got}}
			for mib := range int64(5) {
				m.show(imagebuild.Progress{Stage: imagebuild.StageRead, Message: "reading", Done: mib << 20, Total: 4 << 20})
				time.Sleep(200 * time.Millisecond)
			}
			m.show(imagebuild.Progress{Stage: imagebuild.StageOutput, Message: "a\x1b"})
			m.show(imagebuild.Progress{Stage: imagebuild.StageOutput, Message: "[2Jb"})
			m.show(imagebuild.Progress{Stage: imagebuild.StageBuild, Message: "booting\a"})
			m.endLine()
			if got.String() != want {
				t.Errorf("got %q, want %q", &got, want)
			}
		})
	}
}
