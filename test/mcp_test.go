package test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestTheOfficialMCPClientScansForksAndPollsACallback(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, decoy := w.site(t, nil), w.bareSite(t)
	set := w.declareReplicas(t, "scope: {include: [%s]}\n%s", app.addr, oneReplica)
	// The 2026 protocol has no handshake, and most clients still begin with one.
	byHTTP := func(t *testing.T, mode string) *mcpClient {
		server := w.pipeTo(t, nil, w.access.Program, "mcp", "-e", set.engagement, "--http", "--listen", "127.0.0.1:0", "--json")
		var printed struct{ ID, Secret string }
		server.receive(&printed)
		return w.mcpClient(t, mode, toolArgs{"url": printed.ID, "headers": toolArgs{"Authorization": "Bearer " + printed.Secret}})
	}
	byStdio := func(t *testing.T, mode string) *mcpClient { return w.mcpByStdio(t, mode, set.engagement) }
	documented := regexp.MustCompile("(?s)\n## Tools\n.*?\n###").FindString(read(t, "docs/mcp.md"))

	for transport, connect := range map[string]func(*testing.T, string) *mcpClient{"stdio": byStdio, "http": byHTTP} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			c, old := connect(t, "auto"), connect(t, "legacy")
			if c.Version < "2026" || old.Version >= "2026" || len(old.Tools) != len(c.Tools) {
				t.Errorf("%s has %d tools, and %s has %d", c.Version, len(c.Tools), old.Version, len(old.Tools))
			}
			contains(t, c.Instructions, "get_scope")
			var listed, wanted []string
			for _, tool := range c.Tools {
				listed = append(listed, tool.Name)
				equal(t, "whether "+tool.Name+" only reads", tool.Annotations.ReadOnlyHint, regexp.MustCompile("^(get|check|list|read|poll)_").MatchString(tool.Name))
			}
			for _, cell := range regexp.MustCompile("(?m)^\\| (`.*?`) \\|").FindAllStringSubmatch(documented, -1) {
				wanted = append(wanted, strings.Split(strings.ReplaceAll(cell[1], "`", ""), ", ")...)
			}
			equal(t, "the tools", fmt.Sprint(slices.Sorted(slices.Values(listed))), fmt.Sprint(slices.Sorted(slices.Values(wanted))))
			contains(t, old.call("get_scope", nil).text, `"include":["`+app.addr, "web.replica.test", "mutating manual", `"base"`)

			id := c.call("create_sandbox", nil).ID
			scan := c.sh(id, fmt.Sprintf("nmap -n -Pn --min-rtt-timeout 2s --initial-rtt-timeout 2s -p 80,81 -oX /scan.xml %s %s", app.addr, decoy.addr))
			contains(t, scan.Stdout.Text, "80/tcp open", "81/tcp closed", "80/tcp filtered")
			contains(t, scan.text, "not in scope", "is not a finding")
			equal(t, "what was denied", fmt.Sprint(scan.Denied), "[{["+decoy.addr+"]}]")
			untouched(t, decoy.Node)

			children := c.call("fork_sandbox", toolArgs{"sandbox": id, "count": 2}).Sandboxes
			equal(t, "the children", len(children), 2)
			for _, child := range children {
				equal[any](t, "a child's parent", child.Parent, id)
				contains(t, c.call("read_file", toolArgs{"sandbox": child.ID, "path": "/scan.xml"}).text, `<port protocol=\"tcp\" portid=\"80\"><state state=\"open\"`)
				c.call("write_file", toolArgs{"sandbox": child.ID, "path": "/child", "content": ""})
				c.call("delete_sandbox", toolArgs{"sandbox": child.ID})
				c.fails("exec", toolArgs{"sandbox": child.ID, "command": "true"}, fmt.Sprint(child.ID))
			}
			c.fails("read_file", toolArgs{"sandbox": id, "path": "/child"}, "no such file")

			name := c.call("create_callback", toolArgs{"body": "caught"})
			equal(t, "the callbacks at first", len(c.call("poll_callbacks", toolArgs{"name": name.ID, "wait_seconds": 0}).Callbacks), 0)
			set := replicaSet{t, w, set.engagement, set.branch}
			set.await()
			equal(t, "the answer", set.replica("web.replica.test").sh("curl -s -H X-Pad:%s -H X-Last:yes http://%s/proof", strings.Repeat("x", 2000), name.Host), "caught")
			polled := c.call("poll_callbacks", toolArgs{"name": name.ID})
			contains(t, polled.text, "GET /proof", `"source":"web.replica.test"`)
			last := polled.Callbacks[len(polled.Callbacks)-1]
			equal(t, "whether its request is cut", last.Request.More, true)
			contains(t, c.call("read_callback", toolArgs{"id": last.ID, "offset": last.Request.NextOffset}).Text, "xx\r\nX-Last:yes\r\n")
			equal(t, "the callbacks after those", len(c.call("poll_callbacks", toolArgs{"name": name.ID, "after": polled.Cursor, "wait_seconds": 0}).Callbacks), 0)
		})
	}
}

func TestMCPToolsDriveASandboxAndNoMore(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	check(t, app.EchoUDP(7))
	const file = "scope: {include: [%s], exclude: [\"http://%[1]s/admin/*\"]}\n"
	name := w.engagementFrom(t, file, app.name)
	t.Cleanup(func() { _, _ = w.CloseEngagement(context.Background(), name) })
	c := w.mcpByStdio(t, "auto", name)
	created := c.call("create_sandbox", toolArgs{"label": "recon", "ttl_seconds": 1800})
	id := created.ID
	g := guest{&firebreakv1.Sandbox{Id: fmt.Sprint(id), Engagement: name}, t, w}
	step := func(name string, f func(*testing.T)) {
		t.Run(name, func(t *testing.T) {
			c.t, g.t = t, t
			f(t)
		})
	}

	step("sandboxes and scope", func(t *testing.T) {
		contains(t, c.call("list_sandboxes", nil).text, g.GetId(), `"label":"recon"`)
		if later := c.call("extend_sandbox", toolArgs{"sandbox": id, "ttl_seconds": 3600}); later.ExpireTime <= created.ExpireTime {
			t.Errorf("%s, and then %s", created.text, later.text)
		}
		contains(t, c.call("check_scope", toolArgs{"destinations": []string{app.name, "http://" + app.name + "/admin/users", "other.test"}}).text,
			app.name+`","in_scope":true`, `/admin/users","in_scope":false,"reason":"excluded`, `other.test","in_scope":false`)
	})

	step("arguments reach the command", func(t *testing.T) {
		r := c.call("exec", toolArgs{
			"sandbox": id, "argv": []string{"sh", "-c", `cat; echo "$1 $A $PWD $USER" >&2; exit 3`, "-", "$(a b)"},
			"stdin": "fed", "env": toolArgs{"A": "set"}, "directory": "/tmp", "user": "nobody", "wait_seconds": 300,
		})
		contains(t, r.text, `"exit_code":3`, `"stdout":{"text":"fed"`, `"stderr":{"text":"$(a b) set /tmp nobody\n"`)
		equal(t, "its state", c.call("exec", toolArgs{"sandbox": id, "command": "sleep 600", "timeout_seconds": 1, "wait_seconds": 300}).State, "timed_out")
	})

	step("long output is cut and read on", func(t *testing.T) {
		var want, stdout, stderr strings.Builder
		for i := range 60000 {
			fmt.Fprintln(&want, i+1)
		}
		r := c.sh(id, "seq 60000 | tee /long; seq 60000 >&2")
		equal(t, "the first piece", len(r.Stdout.Text), 16<<10)
		contains(t, r.text, "stdout_offset 16384 and stderr_offset 16384")
		for ; ; r = c.call("read_output", toolArgs{"sandbox": id, "id": r.ID, "stdout_offset": r.Stdout.NextOffset, "stderr_offset": r.Stderr.NextOffset, "max_bytes": 256 << 10}) {
			stdout.WriteString(r.Stdout.Text)
			if stderr.WriteString(r.Stderr.Text); !r.Stdout.More && !r.Stderr.More {
				break
			}
		}
		if stdout.String() != want.String() || stderr.String() != want.String() {
			t.Errorf("got %d and %d bytes, of %d", stdout.Len(), stderr.Len(), want.Len())
		}
		c.fails("read_output", toolArgs{"sandbox": id, "id": r.ID, "stderr_offset": want.Len() + 1}, "stderr_offset is")
		equal(t, "the middle of a file", c.call("read_file", toolArgs{"sandbox": id, "path": "/long", "offset": 300000, "max_bytes": 100}).text,
			fmt.Sprintf(`{"text":%q,"size":%d,"next_offset":300100,"more":true}`+"\n", want.String()[300000:300100], want.Len()))
		c.fails("read_file", toolArgs{"sandbox": id, "path": "/long", "offset": want.Len() + 1}, "offset is")
	})

	step("binary stays safe and exact", func(t *testing.T) {
		data := []byte("\x00\xff\x1b[2J")
		c.call("write_file", toolArgs{"sandbox": id, "path": "/new/\x1bdata", "content": data, "base64": true})
		if r := c.sh(id, "cat /new/*"); r.Stdout.Text != `\x00\xff\x1b[2J` || !r.Stdout.Escaped {
			t.Error(r.text)
		}
		if r := c.call("read_file", toolArgs{"sandbox": id, "path": "/new/\x1bdata", "base64": true}); !bytes.Equal(r.Base64, data) {
			t.Error(r.text)
		}
		contains(t, c.call("list_files", toolArgs{"sandbox": id, "path": "/new"}).text, `{"name":"\\x1bdata","type":"file","size":6,"mode":"0644"}`)
	})

	step("the host's files are out of reach", func(t *testing.T) {
		ours := writeFile(t, "ours", "the host's")
		c.fails("read_file", toolArgs{"sandbox": id, "path": ours}, "no such file")
		c.fails("read_file", toolArgs{"sandbox": "", "path": ours}, "sandbox")
		c.fails("list_files", toolArgs{"sandbox": id, "path": w.access.DataDir}, "no such file")
		c.call("write_file", toolArgs{"sandbox": id, "path": ours + ".new", "content": "the guest's"})
		if _, err := os.Stat(ours + ".new"); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the host has the file: %v", err)
		}
	})

	step("a detached command is polled and cancelled", func(t *testing.T) {
		r := c.call("exec", toolArgs{"sandbox": id, "command": "mkfifo /gate; echo first; cat /gate; sleep 600 &", "detach": true})
		equal(t, "its state", r.State, "running")
		eventually(t, func() error {
			if r = c.call("read_output", toolArgs{"sandbox": id, "id": r.ID, "wait_seconds": 1}); r.Stdout.Text != "first\n" || r.State != "running" {
				return errors.New(r.text)
			}
			return nil
		})
		g.sh("echo second >/gate")
		contains(t, c.call("read_output", toolArgs{"sandbox": id, "id": r.ID, "stdout_offset": r.Stdout.NextOffset, "wait_seconds": 300}).text, `"exit_code":0`, `"text":"second\n"`)

		slow := c.call("exec", toolArgs{"sandbox": id, "command": "sleep 600", "wait_seconds": 1})
		listed := c.call("list_commands", toolArgs{"sandbox": id, "running_only": true})
		if len(listed.Commands) != 1 || listed.Commands[0].ID != slow.ID {
			t.Errorf("%s, and then %s", slow.text, listed.text)
		}
		equal(t, "its state", c.call("cancel_command", toolArgs{"sandbox": id, "id": slow.ID}).State, "cancelled")
	})

	step("a held request waits for a person", func(t *testing.T) {
		r := c.call("exec", toolArgs{"sandbox": id, "command": "curl -sd qty=1 http://" + app.name + "/cart", "detach": true})
		hold := g.awaitHold()
		poll := toolArgs{"sandbox": id, "id": r.ID, "wait_seconds": 0}
		contains(t, c.call("read_output", poll).text, `"held":[{"id":"`+hold.GetId()+`","state":"pending","method":"POST"`, "only a person")
		equal(t, "the requests before the answer", len(app.requests()), 0)
		g.approve(hold)
		poll["wait_seconds"] = 300
		r = c.call("read_output", poll)
		contains(t, r.text, `"exit_code":0`, hold.GetId()+`","state":"approved"`)
		_, err := w.AwaitResponse(t.Context(), hold.GetId())
		check(t, err)
		contains(t, c.call("get_hold", toolArgs{"id": hold.GetId()}).Response.Text, "200 OK\r\n", r.Stdout.Text)
		equal(t, "the next command's holds", len(c.sh(id, "true").Held), 0)
	})

	step("snapshots", func(t *testing.T) {
		saved := c.call("snapshot_sandbox", toolArgs{"sandbox": id, "name": "before"})
		contains(t, c.call("list_snapshots", nil).text, fmt.Sprint(saved.ID))
		c.call("write_file", toolArgs{"sandbox": id, "path": "/after", "content": ""})
		c.call("rollback_sandbox", toolArgs{"sandbox": id, "snapshot": "before"})
		c.fails("read_file", toolArgs{"sandbox": id, "path": "/after"}, "no such file")
		restored := c.call("create_sandbox", toolArgs{"snapshot": "before"})
		contains(t, c.call("list_files", toolArgs{"sandbox": restored.ID, "path": "/"}).text, `"name":"long"`)
		c.call("delete_sandbox", toolArgs{"sandbox": restored.ID})
		c.call("delete_snapshot", toolArgs{"snapshot": "before"})
		equal(t, "the snapshots left", len(c.call("list_snapshots", nil).Snapshots), 0)
	})

	step("the board", func(t *testing.T) {
		c.call("post_message", toolArgs{"topic": "recon", "text": strings.Repeat("a", 1024) + "the rest"})
		first := c.call("read_board", nil)
		contains(t, first.text, `"role":"agent"`, `"next_offset":1024,"more":true`) // And not dev's platform role.
		equal(t, "the rest", c.call("read_message", toolArgs{"id": 1, "offset": 1024}).Text, "the rest")
		c.sh(id, "echo found >/notes; curl -F text=attached -F file=@/notes http://board.firebreak.internal/topics/recon")
		second := c.call("read_board", toolArgs{"topic": "recon", "after": first.Cursor})
		equal(t, "the new messages", len(second.Messages), 1)
		contains(t, second.text, `"role":"sandbox"`, `"attachments":["notes"]`)
		equal(t, "the attachment", c.call("read_message", toolArgs{"id": 2, "attachment": "notes"}).Text, "found\n")
		c.fails("read_message", toolArgs{"id": 3}, "no message 3")
	})

	step("shed probes make a scan incomplete", func(t *testing.T) {
		g.update(file+"limits: {packets_per_second: 0.01}", app.name)
		// The look-up at the end shows that the proxy has read them all.
		r := c.call("exec", toolArgs{"sandbox": id, "wait_seconds": 300, "argv": []string{"bash", "-c", fmt.Sprintf(
			"getent hosts %s; exec 3<>/dev/udp/%s/7; echo >&3; read <&3; for i in {1..100}; do echo >&3; done; getent hosts %[1]s", app.name, app.addr)}})
		if contains(t, r.text, "The scan is incomplete"); r.Shed == 0 {
			t.Error(r.text)
		}
	})

	step("a fork with replicas and an identity makes the children that fit", func(t *testing.T) {
		g.update(file+"%[2]s\ncaps: {sandboxes: 5}\ncredentials: [{name: user, identity: alice, host: %[1]s, cookie: session, secret: mcp-session}]", app.name, oneReplica)
		contains(t, c.call("get_scope", nil).text, "user: placeholder ", "identity alice, cookie session")
		alice := c.call("create_sandbox", toolArgs{"identity": "alice"})
		replicaSet{t, w, name, "main"}.await()
		r := c.call("fork_sandbox", toolArgs{"sandbox": alice.ID, "count": 2, "with_replicas": true, "keep_identity": true})
		contains(t, r.text, `"branch":"br-`, `"failures":["child `, "the engagement's cap")
		equal(t, "the children", len(r.Sandboxes), 1)
		child, err := w.GetSandbox(t.Context(), fmt.Sprint(r.Sandboxes[0].ID))
		check(t, err)
		equal(t, "its identity", child.GetIdentity(), "alice")
		c.fails("fork_sandbox", toolArgs{"sandbox": alice.ID}, "the engagement's cap")
	})

	step("another engagement, a pause and a revocation", func(t *testing.T) {
		neighbour := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, app.name), Ttl: durationpb.New(time.Hour)})
		c.fails("exec", toolArgs{"sandbox": neighbour.GetId(), "command": "true"}, neighbour.GetId())
		w.ok(t, "engagement", "pause", name)
		equal(t, "its state", c.call("get_scope", nil).State, "paused")
		c.fails("create_sandbox", nil, "paused")
		w.ok(t, "token", "revoke", w.mcpTokens(t, name)[0].GetId())
		c.fails("get_scope", nil, "only a person")
	})
}

func (w *world) mcpTokens(t *testing.T, engagement string) (tokens []*firebreakv1.Token) {
	t.Helper()
	for token, err := range w.ListTokens(t.Context()) {
		if check(t, err); token.GetEngagement() == engagement && token.GetDescription() == "firebreak mcp" {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

func TestTheMCPServerRunsOnlyUnderAnAgentToken(t *testing.T) {
	t.Parallel()
	w := shared(t)
	name, other := w.engagement(t, "app.test"), w.engagement(t, "app.test")
	as := func(role string, more ...string) string {
		return "FIREBREAK_TOKEN=" + w.token(t, "default", role, more...)
	}
	agent := as("agent", "-e", name)
	for _, c := range [][3]string{
		{"", "", "can do more than an agent may"},
		{"", "-e missing", `"missing"`},
		{as("operator"), "-e " + name, "cannot make one"},
		{agent, "-e " + other, "is for the engagement"},
		{"", "-e " + name + " --listen 127.0.0.1:0", "need --http"},
		{"", "-e " + name + " --http --listen nonsense", "--listen"},
		{"FIREBREAK_MCP_SECRET=short", "-e " + name + " --http", "FIREBREAK_MCP_SECRET: the secret must be"},
	} {
		cmd := w.access.Command(t.Context(), strings.Fields("mcp "+c[1])...)
		cmd.Env = append(cmd.Env, strings.Fields(c[0])...)
		if r := w.finish(t, cmd); r.exit != 1 || r.stdout != "" || !strings.Contains(r.stderr, c[2]) {
			t.Errorf("mcp %s: %+v; want it to fail with %q", c[1], r, c[2])
		}
	}
	equal(t, "the tokens that those left", len(w.mcpTokens(t, name)), 0)

	request := func(id int, method string, params toolArgs) toolArgs {
		return toolArgs{"jsonrpc": "2.0", "id": id, "method": method, "params": params}
	}
	// start leaves the server in a long call.
	start := func(env string, args ...string) *piped {
		p := w.pipeTo(t, strings.Fields(env), append([]string{w.access.Program, "mcp"}, args...)...)
		p.send(request(1, "initialize", toolArgs{"protocolVersion": "2025-06-18", "capabilities": toolArgs{}, "clientInfo": toolArgs{"name": "test", "version": "1"}}))
		var reply any
		p.receive(&reply)
		p.send(request(2, "tools/call", toolArgs{"name": "poll_callbacks", "arguments": toolArgs{"wait_seconds": 300}}))
		p.send(request(3, "tools/call", toolArgs{"name": "get_scope"}))
		p.receive(&reply)
		contains(t, fmt.Sprint(reply), "engagement:"+name+" ")
		return p
	}
	start(agent)
	equal(t, "the tokens made for an agent", len(w.mcpTokens(t, name)), 0)

	admin := as("admin")
	for how, end := range map[string]func(*piped){
		"its input ends": func(p *piped) { p.in.Close() },
		"a signal":       func(p *piped) { check(t, p.cmd.Process.Signal(syscall.SIGTERM)) },
		"a signal while nobody reads": func(p *piped) {
			p.send(request(4, "tools/call", toolArgs{"name": strings.Repeat("x", 1<<20)})) // The error repeats it, and fills the pipe.
			_, err := p.lines.Peek(1)
			check(t, errors.Join(err, p.cmd.Process.Signal(syscall.SIGTERM)))
		},
		"its reader leaves": func(p *piped) {
			p.out.Close()
			p.send(request(4, "ping", toolArgs{}))
		},
		"too long a message": func(p *piped) { _, _ = p.in.Write([]byte(`"` + strings.Repeat("x", 5<<20))) },
	} {
		p := start(admin, "-e", name, "--token-ttl", "20m")
		token := w.mcpTokens(t, name)[0]
		equal(t, "the token's role", token.GetRole(), firebreakv1.Role_ROLE_AGENT)
		equal(t, "the token's life", token.GetExpireTime().AsTime().Sub(token.GetCreateTime().AsTime()).Round(10*time.Minute), 20*time.Minute)
		contains(t, p.said(), token.GetId())
		end(p)
		eventually(t, func() error {
			if len(w.mcpTokens(t, name)) > 0 {
				return fmt.Errorf("the token is left after %s: %s", how, p.said())
			}
			return nil
		})
	}

	const secret = "a-secret-of-our-own"
	p := w.pipeTo(t, []string{"FIREBREAK_MCP_SECRET=" + secret}, append([]string{w.access.Program},
		strings.Fields(strings.Replace(example(t, "docs/mcp.md", "sh"), "shop-q1", name, 1) + " --allow-host tools.test")[1:]...)...)
	url, err := p.lines.ReadString('\n')
	check(t, err)
	equal(t, "the default address", url, "http://127.0.0.1:8340/mcp\n")
	for header, status := range map[string]int{
		"Host: tools.test": http.StatusOK, "Host: rebound.test": http.StatusForbidden, "Origin: http://page.test": http.StatusForbidden,
	} {
		r := w.finish(t, exec.CommandContext(t.Context(), "curl", "-si", "--noproxy", "*", "-H", header, "--oauth2-bearer", secret, "-H", "Content-Type: application/json",
			"-d", `{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}`, strings.TrimSpace(url)))
		contains(t, r.stdout, fmt.Sprint("HTTP/1.1 ", status))
	}
	contains(t, w.finish(t, exec.CommandContext(t.Context(), "curl", "-si", "--noproxy", "*", "-d", "{}", strings.TrimSpace(url))).stdout, "HTTP/1.1 401")
	check(t, p.cmd.Process.Signal(syscall.SIGINT))
	rest, _ := p.lines.ReadString('\n')
	equal(t, "what else it printed", rest, "")
	p.exits()
	equal(t, "the tokens left", len(w.mcpTokens(t, name)), 0)
}
