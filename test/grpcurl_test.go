package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestGrpcurlRunsACommandFromTheDocsAlone(t *testing.T) {
	t.Parallel()
	w := shared(t)
	_, section, _ := strings.Cut(read(t, "docs/api.md"), "\n## With grpcurl\n")
	section, _, _ = strings.Cut(section, "\n## ")
	var script string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
		script += block[1]
	}
	cmd := exec.CommandContext(t.Context(), "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir = t.TempDir()
	cmd.Env = w.access.Command(t.Context()).Env
	cmd.Env = append(cmd.Env, "PATH="+filepath.Join(string(testenv.Prefix()), "build/grpcurl/bin")+":"+os.Getenv("PATH"))
	r := w.finish(t, cmd)
	if r.exit != 0 {
		t.Fatalf("%s\n%+v", script, r)
	}
	contains(t, r.stdout, `"state": "COMMAND_STATE_EXITED"`, `"exitCode": 0`, "ENGAGEMENT_STATE_CLOSED", "\nfirebreak.v1.SandboxService\n", "repeated string argv = 1")

	// The evidence names the sandbox whose host name was printed.
	ran := guest{&firebreakv1.Sandbox{Engagement: "hello"}, t, w}.awaitEvent("command.end", nil)
	contains(t, r.stdout, "\nhello from "+ran.GetSandbox()+"\n")
}
