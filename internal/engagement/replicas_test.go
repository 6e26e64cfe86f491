package engagement

import (
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func sameReplicas(t *testing.T, e *firebreakv1.Engagement, text string) {
	t.Helper()
	want := &firebreakv1.Engagement{}
	if err := prototext.Unmarshal([]byte(text), want); err != nil {
		t.Fatal(err)
	}
	if got := (&firebreakv1.Engagement{Replicas: e.GetReplicas()}); !proto.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", prototext.Format(got), prototext.Format(want))
	}
}

func TestEveryKeyOfAReplicaIsRead(t *testing.T) {
	reading, err := Read(&firebreakv1.EngagementFile{Filename: "e.yaml", Templates: map[string]string{"db.replica.test": "img-1", "web.replica.test": "unasked"}, Text: head + `replicas:
  - name: Web.Replica.Test.
    aliases: [www, bücher.test]
    template: shop
    ports: [8080, 53/UDP, 8080/tcp, 9000-9001]
    peers: [db, web.replica.test, db.replica.test]
    depends_on: db
    env: {PORT: 010, EMPTY: "", SPACED: " a ", FLAG: no}
    entrypoint: []
    command: serve --greeting 'hello there'
    user: www:www
    workdir: /srv
    ready: {url: "http://www:8080/health", interval: 200ms, timeout: 2s, deadline: 5m}
    node_labels: {rack: a}
  - name: db.replica.test
    aliases: db
    image: postgres:17
    files: [{from: seed, to: /seed/}]
    cpus: 2
    memory: 1GiB
    disk: 2GB
    env: [A=b=c]
    ready: {command: [pg_isready, -q]}
    seed: [psql -f /seed/a.sql, [psql, -c, "select 1;"]]
`}, now)
	if err != nil {
		t.Fatal(err)
	}
	sameReplicas(t, reading.Engagement, `
		replicas {
			name: "web.replica.test" aliases: ["www", "xn--bcher-kva.test"] address: "198.18.129.1" template: "shop"
			ports: [{number: 8080}, {number: 53 udp: true}, {number: 9000}, {number: 9001}] peers: "db.replica.test" depends_on: "db.replica.test"
			env: [{key: "PORT" value: "010"}, {key: "EMPTY"}, {key: "SPACED" value: " a "}, {key: "FLAG" value: "no"}]
			entrypoint {} command {words: ["serve", "--greeting", "hello there"]} user: "www:www" directory: "/srv"
			ready {url: "http://www:8080/health" interval {nanos: 200000000} timeout {seconds: 2} deadline {seconds: 300}}
			node_labels {key: "rack" value: "a"}
		}
		replicas {
			name: "db.replica.test" aliases: "db" address: "198.18.129.2" template: "img-1" env {key: "A" value: "b=c"}
			ready {command {words: ["pg_isready", "-q"]}} seed: [{words: ["psql", "-f", "/seed/a.sql"]}, {words: ["psql", "-c", "select 1;"]}]
		}`)
	web, db := reading.Recipes[0], reading.Recipes[1]
	if web.Built() || !db.Built() || db.Image != "postgres:17" || db.CPUs != 2 || db.MemoryMiB != 1024 || db.DiskMiB != 1908 ||
		!slices.Equal(db.Files, []Copy{{From: "seed", To: "/seed/", Place: "e.yaml:20"}}) {
		t.Errorf("recipes: %+v", reading.Recipes)
	}
}

func TestPromise16MistakesInReplicasAreErrorsWithTheirLine(t *testing.T) {
	const a = "replicas:\n- name: a.test\n  template: t\n" // To line 5.
	var many, bomb strings.Builder
	for i := range MaxReplicas {
		fmt.Fprintf(&many, "- {name: r%d.test, template: t}\n", i)
		fmt.Fprintf(&bomb, "- {name: r%d.test, template: t, seed: *s}\n", i)
	}
	for text, want := range map[string]string{
		"replicas:\n- template: t\n":                            `:4: replicas: "name" is required`,
		"replicas:\n- name: a.test\n":                           `:4: replicas: a.test needs either a template or an image`,
		"replicas:\n- {name: 10.0.0.1, template: t}\n":          `:4: replicas.name: "10.0.0.1": neither a name`,
		"replicas:\n- {name: a.test, template: 'nginx:1'}\n":    `:4: replicas.template: "nginx:1" is not a template's name`,
		a + "  image: nginx\n":                                  `:4: replicas: a.test needs either`,
		a + "  port: 80\n":                                      `:6: unknown key "replicas.port"`,
		a + "  aliases: [Board.firebreak.internal]\n":           `:6: replicas.aliases: the names under firebreak.internal`,
		a + "  aliases: [localhost]\n":                          `:6: replicas.aliases: to every guest`,
		a + "  aliases: ['*.a.test']\n":                         `:6: replicas.aliases: "*.a.test": a name cannot contain`,
		a + "- {name: b.test, template: t, aliases: A.test}\n":  `:6: a.test is already a replica's name or alias, at e.yaml:4`,
		a + "  peers:\n  - b.test\n":                            `:7: peers: no replica is named b.test`,
		a + "  depends_on: [b.test]\n":                          `:6: depends_on: no replica is named b.test`,
		a + "  depends_on: [a.test]\n":                          `:6: depends_on makes a cycle: a.test -> a.test`,
		a + "channels: {tooling: {hosts: ['a.test:443']}}\n":    `:4: a.test cannot be a replica, since a.test:443 is a host of the tooling channel`,
		a + "  ports: [0]\n":                                    `:6: replicas.ports: "0" is not a port`,
		a + "  ports: [65536]\n":                                `:6: replicas.ports: "65536" is not a port`,
		a + "  ports: ['8080:80']\n":                            `:6: replicas.ports: "8080:80" is not a port`,
		a + "  ports: [1-65535]\n":                              `:6: replicas.ports has more than the limit of 1024`,
		a + "  env:\n    A:\n":                                  `:7: replicas.env: a value is missing`,
		a + "  env: [A=1, A=2]\n":                               `:6: replicas.env: "A" is set twice`,
		a + "  env: [A]\n":                                      `:6: replicas.env: write KEY=VALUE`,
		a + "  env: {A: \"\\0\"}\n":                             `:6: replicas.env: a value has a NUL`,
		a + "  command: a && b\n":                               `:6: replicas.command: no shell reads this`,
		a + "  command: a 'b\n":                                 `:6: replicas.command: a quote is not closed`,
		a + "  seed: [psql, -f, a.sql]\n":                       `:6: replicas.seed: a command starts with a program`,
		a + "  workdir: srv\n":                                  `:6: replicas.workdir: "srv" must be a path`,
		a + "  ready: {tcp: 80, url: 'http://a.test'}\n":        `:6: replicas.ready takes only one`,
		a + "  ready: {url: 'http://b.test'}\n":                 `:6: replicas.ready.url: "http://b.test" must be a URL of the replica`,
		a + "  ready: {interval: 5}\n":                          `:6: replicas.ready.interval: "5" is not a duration`,
		a + "  memory: 512\n":                                   `:6: replicas.memory must be from 192MiB`,
		a + "  cpus: 0.5\n":                                     `:6: replicas.cpus must be a whole number`,
		a + "  files: [{from: a, to: b}]\n":                     `:6: replicas.files.to: "b" must be a path`,
		a + "  files: [{content: a, to: /b/}]\n":                `:6: replicas.files: with content, to must name a file`,
		a + many.String():                                       `:4: replicas has 65 items, and the limit is 64`,
		"staging: {proxy_secret: s}\n":                          `:3: staging.sources must list`,
		"staging: {sources: [stage.test]}\n":                    `:3: staging.sources: "stage.test": this takes an address`,
		"staging: {sources: [0.0.0.0/0]}\n":                     `:3: staging.sources: "0.0.0.0/0": a range must lie`,
		"staging: {sources: 192.0.2.1, proxy_secret: 'a b!'}\n": `:3: staging.proxy_secret is the name of a secret`,

		a + "  depends_on: b\n- {name: b, template: t, depends_on: c}\n- {name: c, template: t, depends_on: b}\n":                                                       `:8: depends_on makes a cycle: b -> c -> b`,
		a + "  command: &w " + strings.Repeat("w", 60000) + "\n  seed: &s [" + strings.Repeat("*w,", maxItems) + "]\n" + strings.SplitAfterN(bomb.String(), "\n", 2)[1]: `come to more than`,
	} {
		if _, err := Parse("e.yaml", head+text, now, NoLoader); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%.120q) = %v; want %s", text, err, want)
		}
	}
}

func TestWordsAreSplitAsAShellSplitsThem(t *testing.T) {
	for _, text := range []string{`a  b`, `a "b c" 'd e'`, `a"b"'c' "" ''`, `a\ b \"c\"`, `"a\"b\\c\d" 'a\b'`, "a \\\n b", `"a;b" \; '|'`, `"it's" é`} {
		out, err := exec.Command("sh", "-c", `printf '%s\0' `+text).Output()
		if err != nil {
			t.Fatal(err)
		}
		if got, err := splitWords(text); err != nil || strings.Join(got, "\x00")+"\x00" != string(out) {
			t.Errorf("%s: got %q, %v; the shell got %q", text, got, err, out)
		}
	}
}

func TestAddressesLastAndFreedOnesComeLast(t *testing.T) {
	var stored *firebreakv1.Engagement
	update := func(names ...string) (addresses []string) {
		text := head + "replicas:\n"
		for _, name := range names {
			text += "- {name: " + name + ", template: t}\n"
		}
		e, err := Parse("e.yaml", text, now, NoLoader)
		if err != nil {
			t.Fatal(err)
		}
		AssignAddresses(e, stored)
		stored = e
		for _, replica := range e.GetReplicas() {
			addresses = append(addresses, strings.TrimPrefix(replica.GetAddress(), "198.18.129."))
		}
		return addresses
	}
	for _, step := range [][2]string{{"a b c", "1 2 3"}, {"b a", "2 1"}, {"d a b", "4 1 2"}, {"e b", "5 2"}} {
		if got := strings.Join(update(strings.Fields(step[0])...), " "); got != step[1] {
			t.Fatalf("%s have %s, not %s", step[0], got, step[1])
		}
	}
	for i := 6; i <= 254; i++ {
		if got := update("b", fmt.Sprint("n", i)); !slices.Equal(got, []string{"2", fmt.Sprint(i)}) {
			t.Fatalf("got %s for the name %d", got, i)
		}
	}
	if got := update("b", "y", "z"); !slices.Equal(got, []string{"2", "3", "4"}) {
		t.Errorf("with every address used once, got %s", got)
	}
}

func TestStagingSourcesAreMatchedByAddress(t *testing.T) {
	e, err := Parse("e.yaml", head+"staging: {sources: [192.0.2.0/28, 2001:db8::1], proxy_secret: stage}", now, NoLoader)
	if err != nil {
		t.Fatal(err)
	}
	for addr, want := range map[string]bool{"192.0.2.15": true, "::ffff:192.0.2.1": true, "2001:db8::1": true, "192.0.2.16": false, "2001:db8::2": false} {
		if FromStaging(e, netip.MustParseAddr(addr)) != want {
			t.Errorf("%s: want %v", addr, want)
		}
	}
}
