package test

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// These helpers drive `firebreak mcp` through the official Python client.

// A piped program is on the lab's Host, and is spoken to in lines of JSON.
type piped struct {
	t      *testing.T
	cmd    *exec.Cmd
	in     io.WriteCloser
	out    io.ReadCloser
	lines  *bufio.Reader
	stderr string // Its file.
}

func (w *world) pipeTo(t *testing.T, env []string, argv ...string) *piped {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 10*patience)
	p := &piped{t: t, cmd: exec.CommandContext(ctx, argv[0], argv[1:]...), stderr: filepath.Join(t.TempDir(), "stderr")}
	p.cmd.Env = slices.Concat(w.access.Command(ctx).Env, []string{"PATH=" + filepath.Dir(w.access.Program) + ":" + os.Getenv("PATH")}, env)
	p.cmd.Cancel, p.cmd.WaitDelay = func() error { return p.cmd.Process.Signal(syscall.SIGTERM) }, patience
	stderr, err := os.Create(p.stderr)
	check(t, err)
	defer stderr.Close()
	p.cmd.Stderr = stderr
	p.in, err = p.cmd.StdinPipe()
	check(t, err)
	p.out, err = p.cmd.StdoutPipe()
	check(t, err)
	p.lines = bufio.NewReader(p.out)
	check(t, w.Host.Do(p.cmd.Start))
	t.Cleanup(func() {
		cancel()
		_ = p.cmd.Wait()
	})
	return p
}

func (p *piped) said() string {
	text, _ := os.ReadFile(p.stderr)
	return string(text)
}

func (p *piped) send(value any) {
	p.t.Helper()
	check(p.t, json.NewEncoder(p.in).Encode(value))
}

func (p *piped) receive(value any) {
	p.t.Helper()
	line, err := p.lines.ReadBytes('\n')
	if err == nil {
		err = json.Unmarshal(line, value)
	}
	if err != nil {
		p.t.Fatalf("%v: %.2000s\n%s", err, line, p.said())
	}
}

// exits waits for the status 0.
func (p *piped) exits() {
	p.t.Helper()
	if err := p.cmd.Wait(); err != nil {
		p.t.Errorf("%v\n%s", err, p.said())
	}
}

// An mcpClient is the official one, connected.
type mcpClient struct {
	*piped
	Version, Instructions string
	Tools                 []struct {
		Name, Description string
		Annotations       struct{ ReadOnlyHint bool }
	}
}

// mcpClient takes a mode of the official client's, and a server as a client's configuration has it.
func (w *world) mcpClient(t *testing.T, mode string, server any, env ...string) *mcpClient {
	t.Helper()
	config, err := json.Marshal(server)
	check(t, err)
	c := &mcpClient{piped: w.pipeTo(t, env, append(pythonClient("mcp_relay.py"), mode, string(config))...)}
	c.receive(c)
	return c
}

// mcpByStdio has the client start the server as docs/mcp.md says.
func (w *world) mcpByStdio(t *testing.T, mode, engagement string, env ...string) *mcpClient {
	t.Helper()
	var config struct{ MCPServers struct{ Firebreak any } }
	check(t, json.Unmarshal([]byte(strings.ReplaceAll(example(t, "docs/mcp.md", "json"), "shop-q1", engagement)), &config))
	return w.mcpClient(t, mode, config.MCPServers.Firebreak, env...)
}

type toolArgs = map[string]any

type toolPiece struct {
	Text          string
	Base64        []byte
	Escaped, More bool
	Size          int
	NextOffset    int `json:"next_offset"`
}

// A toolResult has the fields of every tool's.
type toolResult struct {
	toolPiece
	// text is what a model is shown.
	text string

	ID                       any
	State, Host, Parent      string
	ExitCode                 *int   `json:"exit_code"`
	ExpireTime               string `json:"expire_time"`
	Stdout, Stderr, Response toolPiece
	Request, Body            toolPiece
	Cursor, Shed             int
	Denied                   []struct{ Destinations []string }

	Held, Sandboxes, Callbacks, Messages, Commands, Snapshots []toolResult
}

func (c *mcpClient) try(tool string, args toolArgs) (r toolResult, failed bool) {
	c.t.Helper()
	var reply struct {
		IsError           bool
		Content           []struct{ Text string }
		StructuredContent *toolResult
	}
	reply.StructuredContent = &r
	c.send(toolArgs{"name": tool, "arguments": args})
	c.receive(&reply)
	r.text = reply.Content[0].Text
	return r, reply.IsError
}

func (c *mcpClient) call(tool string, args toolArgs) toolResult {
	c.t.Helper()
	r, failed := c.try(tool, args)
	if failed {
		c.t.Fatalf("%s %.500v: %s", tool, args, r.text)
	}
	return r
}

func (c *mcpClient) fails(tool string, args toolArgs, reason string) {
	c.t.Helper()
	if r, failed := c.try(tool, args); !failed || !strings.Contains(r.text, reason) || strings.Contains(r.text, "rpc error") {
		c.t.Errorf("%s %.500v: got %s; want it to fail with %q", tool, args, r.text, reason)
	}
}

// sh runs a script that must succeed.
func (c *mcpClient) sh(sandbox any, script string) toolResult {
	c.t.Helper()
	r := c.call("exec", toolArgs{"sandbox": sandbox, "command": script, "wait_seconds": 300})
	if r.ExitCode == nil || *r.ExitCode != 0 {
		c.t.Fatalf("%s: %s", script, r.text)
	}
	return r
}
