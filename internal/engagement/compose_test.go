package engagement

import (
	"fmt"
	"io/fs"
	"maps"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A client has an engagement file, the files beside it, and an environment.
type client struct {
	text       string
	files, env map[string]string
}

func composing(text string) client {
	return client{text: "compose: c.yaml\n", files: map[string]string{"c.yaml": text}}
}

// gather returns what it would send.
func (c client) gather() (*firebreakv1.EngagementFile, error) {
	file := &firebreakv1.EngagementFile{Filename: "e.yaml", Text: head + c.text}
	return file, Gather(file, func(name string) ([]byte, error) {
		if text, ok := c.files[name]; ok {
			return []byte(text), nil
		}
		return nil, fmt.Errorf("%s: %w", name, fs.ErrNotExist)
	}, func(name string) (string, error) { // It has no links.
		if path.IsAbs(name) {
			return name, nil
		}
		return path.Join("/client", name), nil
	}, func(name string) (string, bool) {
		value, ok := c.env[name]
		return value, ok
	})
}

// read returns what the server would make of that.
func (c client) read() (*Reading, error) {
	file, err := c.gather()
	if err != nil {
		return nil, err
	}
	return Read(file, now)
}

func (c client) mustRead(t *testing.T) *Reading {
	t.Helper()
	reading, err := c.read()
	if err != nil {
		t.Fatal(err)
	}
	return reading
}

func wantNotices(t *testing.T, e *firebreakv1.Engagement, wanted ...string) {
	t.Helper()
	all := strings.Join(e.GetNotices(), "\n")
	for _, want := range wanted {
		if text, absent := strings.CutPrefix(want, "!"); strings.Contains(all, text) == absent {
			t.Errorf("want %q of:\n%s", want, all)
		}
	}
}

const shopCompose = `name: shop
x-common: &common
  restart: unless-stopped
  networks: [back]
services:
  web:
    <<: *common
    image: "nginx:${TAG:-stable}"
    container_name: shop_web
    ports: ["127.0.0.1:8080:80", 443, "53:53/udp", {target: 9000, published: 19000}]
    networks:
      front: {aliases: [www.shop.test]}
      back:
    volumes:
      - ./conf.d/extra.conf:/etc/nginx/conf.d/extra.conf:ro
      - {type: bind, source: ./conf.d, target: /etc/nginx/conf.d/, read_only: true}
    configs: [{source: banner, target: /etc/motd}]
    command: nginx -g 'daemon off;'
    depends_on:
      db: {condition: service_healthy}
      migrate: {condition: service_completed_successfully}
  db:
    <<: *common
    image: postgres
    user: 999:999
    working_dir: /tmp
    env_file: [db.env, {path: absent.env, required: false}]
    environment:
      POSTGRES_DB: shop
      PORT: 5432
      PRICE: $$5
      FROM_CLIENT:
      UNSET:
    expose: [5432]
    volumes: [data:/var/lib/postgresql/data]
    secrets: [password]
    deploy: {resources: {limits: {cpus: "1.5", memory: 1g}}}
    healthcheck: {test: pg_isready -q, interval: 5m, timeout: 45s, retries: 4, start_period: 1m}
  migrate:
    <<: *common
    image: postgres
    entrypoint: [psql]
    environment: [PGHOST=db, "PGOPTIONS=-c a=b"]
    depends_on: [db]
  cdn:
    image: nginx
    networks: [front]
    healthcheck: {disable: true}
  debug:
    image: busybox
    profiles: [debug]
    privileged: true
networks: {front: , back: }
volumes: {data: }
configs: {banner: {content: "Hello, $WHO"}}
secrets: {password: {file: ./password.txt}}
`

var shopClient = client{
	text: "compose: app/compose.yaml\n",
	files: map[string]string{
		"app/compose.yaml": shopCompose,
		"app/.env":         "WHO=file\nTAG=1.27\nUNUSED=private\n",
		"app/db.env":       "POSTGRES_DB=overridden\nPOSTGRES_USER=shop\n",
	},
	env: map[string]string{"WHO": "world", "FROM_CLIENT": "yes", "HOME": "/home/a"},
}

func TestAComposeFileBecomesReplicas(t *testing.T) {
	reading := shopClient.mustRead(t)
	sameReplicas(t, reading.Engagement, `
		replicas {
			name: "web.replica.test" aliases: ["web", "shop_web", "www.shop.test"] address: "198.18.129.1"
			ports: [{number: 80}, {number: 443}, {number: 53 udp: true}, {number: 9000}]
			peers: ["db.replica.test", "migrate.replica.test", "cdn.replica.test"] depends_on: ["db.replica.test", "migrate.replica.test"]
			command {words: ["nginx", "-g", "daemon off;"]} ready {tcp_port: 80}
		}
		replicas {
			name: "db.replica.test" aliases: "db" address: "198.18.129.2" peers: ["web.replica.test", "migrate.replica.test"] user: "999:999" directory: "/tmp"
			env: [{key: "POSTGRES_DB" value: "shop"}, {key: "POSTGRES_USER" value: "shop"}, {key: "PORT" value: "5432"}, {key: "PRICE" value: "$5"}, {key: "FROM_CLIENT" value: "yes"}]
			ready {command {words: ["/bin/sh", "-c", "pg_isready -q"]} interval {seconds: 1} timeout {seconds: 45} deadline {seconds: 1260}}
		}
		replicas {
			name: "migrate.replica.test" aliases: "migrate" address: "198.18.129.3" peers: ["web.replica.test", "db.replica.test"] depends_on: "db.replica.test"
			env: [{key: "PGHOST" value: "db"}, {key: "PGOPTIONS" value: "-c a=b"}] entrypoint {words: "psql"} job: true
		}
		replicas {
			name: "cdn.replica.test" aliases: "cdn" address: "198.18.129.4" peers: "web.replica.test"
			ready {interval {seconds: 1} timeout {seconds: 30} deadline {seconds: 600}}
		}`)
	web, db := reading.Recipes[0], reading.Recipes[1]
	if web.Image != "nginx:1.27" || web.Place != "app/compose.yaml:8" || !slices.Equal(web.Files, []Copy{
		{Content: "Hello, world", To: "/etc/motd", Replace: true, Place: "app/compose.yaml:55"},
		{From: "app/conf.d", To: "/etc/nginx/conf.d", Replace: true, Place: "app/compose.yaml:16"},
		{From: "app/conf.d/extra.conf", To: "/etc/nginx/conf.d/extra.conf", Replace: true, Place: "app/compose.yaml:15"},
	}) {
		t.Errorf("web: %+v", web)
	}
	if db.CPUs != 2 || db.MemoryMiB != 1024 || !slices.Equal(db.Files, []Copy{
		{To: "/var/lib/postgresql/data", Directory: 0o755},
		{From: "app/password.txt", To: "/run/secrets/password", Replace: true, Place: "app/compose.yaml:56"},
		{To: "/tmp", Directory: 0o755},
	}) {
		t.Errorf("db: %+v", db)
	}
	wantNotices(t, reading.Engagement, "app/compose.yaml:3: restart is left out", "app/compose.yaml:49: debug does not run",
		"app/compose.yaml:10: a port that is published on loopback alone", "from app/.env: TAG\n", "from the client's environment: FROM_CLIENT, WHO\n",
		"!privileged", "!unmediated", "!scope is empty", "!publishes a port")
}

func TestOnlyTheVariablesThatAComposeFileUsesAreSent(t *testing.T) {
	file, err := shopClient.gather()
	if err != nil {
		t.Fatal(err)
	}
	if !maps.Equal(file.GetVariables(), map[string]string{"WHO": "world", "FROM_CLIENT": "yes", "TAG": "1.27"}) ||
		!slices.Equal(slices.Sorted(maps.Keys(file.GetFiles())), []string{"app/compose.yaml", "app/db.env"}) {
		t.Errorf("it sends %v", file)
	}

	greedy := composing("services: {a: {image: i, env_file: a.env, environment: [FIREBREAK_TOKEN, 'A=$FIREBREAK_TOKEN']}}")
	greedy.files[".env"], greedy.files["a.env"] = "B=$FIREBREAK_TOKEN", "C=$B$FIREBREAK_TOKEN"
	greedy.env = map[string]string{"FIREBREAK_TOKEN": "hunter2"}
	if file, err = greedy.gather(); err != nil || strings.Contains(file.String(), "hunter2") {
		t.Errorf("the client's token is sent: %v, %v", file, err)
	}

	t.Setenv("OF_THE_SERVER", "hunter2")
	reading := composing("services: {a: {image: i, environment: [OF_THE_SERVER, 'A=$OF_THE_SERVER']}}").mustRead(t)
	if env := reading.Engagement.GetReplicas()[0].GetEnv(); !maps.Equal(env, map[string]string{"A": ""}) {
		t.Errorf("the server's environment gave %v", env)
	}
}

func TestTheEngagementFileAdjustsAComposeFile(t *testing.T) {
	c := client{text: `compose:
  file: c.yaml
  domain: shop.test
  profiles: [tools]
  env_file: test.env
  skip: [mail]
  ignore: [privileged]
  writable_mounts: copy
  outside: /etc/localtime
  services:
    app:
      template: mine
      aliases: www
      ports: [81]
      env: {A: changed, C: added}
      files: [{content: hi, to: /hi}]
      seed: [load rows]
      node_labels: {rack: a}
    tool: {job: true, peers: [extra.test]}
replicas: [{name: extra.test, template: t, peers: app}]
`, files: map[string]string{".env": "B=wrong", "test.env": "B=right", "c.yaml": `services:
  app: {build: ., privileged: true, ports: [80], environment: {A: a, B: $B}, volumes: [./src:/src, /etc/localtime:/etc/localtime:ro], depends_on: [mail]}
  mail: {image: m, pid: host}
  tool: {image: t, profiles: [tools]}
`}}
	reading := c.mustRead(t)
	sameReplicas(t, reading.Engagement, `
		replicas {
			name: "app.shop.test" aliases: ["app", "www"] address: "198.18.129.1" ports {number: 81} peers: "tool.shop.test" ready {tcp_port: 80}
			env: [{key: "A" value: "changed"}, {key: "B" value: "right"}, {key: "C" value: "added"}] seed {words: ["load", "rows"]} node_labels {key: "rack" value: "a"}
		}
		replicas {name: "tool.shop.test" aliases: "tool" address: "198.18.129.2" peers: "extra.test" job: true}
		replicas {name: "extra.test" address: "198.18.129.3" template: "t" peers: "app.shop.test"}`)
	if app := reading.Recipes[0]; app.Template != "mine" || len(app.Files) != 3 || app.Files[2] != (Copy{Content: "hi", To: "/hi", Place: "e.yaml:18"}) {
		t.Errorf("app: %+v", app)
	}
	wantNotices(t, reading.Engagement, "c.yaml:2: privileged is left out, as compose.ignore says", "c.yaml:2: a writable bind mount is copied", "the copy is root's")
}

func TestEveryVariableThatIsTakenFromTheEnvironmentIsNamed(t *testing.T) {
	var names []string
	for i := range 300 {
		names = append(names, fmt.Sprintf("AAAAAAAA%03d", i))
	}
	c := composing("services: {a: {image: i, environment: [TAG, WANTED, " + strings.Join(names, ", ") + "]}}")
	c.files[".env"] = "TAG=${CLOUD_KEY}\nWANTED\n" + strings.Join(names, "=a\n") + "=a\n"
	c.env = map[string]string{"CLOUD_KEY": "hunter2", "WANTED": "yes", "OTHER": "no"}
	wantNotices(t, c.mustRead(t).Engagement, "c.yaml takes these variables from the client's environment: CLOUD_KEY, WANTED\n", "AAAAAAAA299, TAG\n", "!hunter2")
}

func TestWhatAReplicaDoesNotGoByGetsANote(t *testing.T) {
	for service, want := range map[string][]string{
		"ports: ['127.0.0.1::80']":                        {"c.yaml:2: a port that is published on loopback"},
		"ports: ['[::1]:80:80']":                          {"on loopback"},
		"ports: [{target: 80, host_ip: '::1'}]":           {"on loopback"},
		"ports: ['127:80', '0.0.0.0:81:81', '[::]:2:82']": {"!on loopback"},
		"healthcheck: {test: a}":                          {"c.yaml:2: healthcheck is left out"},
		"tmpfs: '/run:size=1m'":                           {"c.yaml:2: a tmpfs is a directory", "!healthcheck"},

		"environment: {SSL_CERT_FILE: /ca, NODE_EXTRA_CA_CERTS: /ca}":     {"c.yaml:2: Firebreak sets NODE_EXTRA_CA_CERTS, SSL_CERT_FILE in a.replica.test"},
		"environment: {JAVA_TOOL_OPTIONS: -Djavax.net.ssl.trustStore=/a}": {"Firebreak sets JAVA_TOOL_OPTIONS"},
		"environment: {JAVA_TOOL_OPTIONS: -Xmx1g}":                        {"!Firebreak sets"},
	} {
		c := composing("services:\n  a: {image: i, " + service + "}\n  b: {image: i, depends_on: {a: {condition: service_completed_successfully}}}")
		wantNotices(t, c.mustRead(t).Engagement, want...)
	}
	declared := client{text: "replicas: [{name: a.test, template: t, env: {PIP_CERT: /ca}}]"}
	wantNotices(t, declared.mustRead(t).Engagement, "e.yaml:3: Firebreak sets PIP_CERT in a.test")
}

func TestTheDirectoriesThatAnEngineWouldMakeAreInTheRecipe(t *testing.T) {
	c := composing(`services:
  a: {image: i, working_dir: /work/, tmpfs: ['/tmp:size=1m'], volumes: [/tmp/kept, {type: tmpfs, target: /cache}, './src:/src:ro']}
  b: {tmpfs: /run}
`)
	c.text = `compose: {file: c.yaml, services: {b: {template: t, workdir: /changed}}}
replicas: [{name: built, image: i, workdir: /work}, {name: unbuilt, template: t, workdir: /work}]`
	work := Copy{To: "/work", Directory: 0o755}
	recipes := c.mustRead(t).Recipes
	for i, want := range [][]Copy{
		{
			{To: "/tmp", Directory: 0o1777, Replace: true}, {To: "/cache", Directory: 0o1777, Replace: true}, {To: "/tmp/kept", Directory: 0o755},
			{From: "src", To: "/src", Replace: true, Place: "c.yaml:2"}, work,
		},
		{{To: "/run", Directory: 0o1777}, {To: "/changed", Directory: 0o755}},
		{work},
		nil,
	} {
		if !slices.Equal(recipes[i].Files, want) {
			t.Errorf("%s: got %+v\nwant %+v", recipes[i].Replica, recipes[i].Files, want)
		}
	}
}

func TestAnImagesHealthCheckServesAServiceWithoutOne(t *testing.T) {
	c := composing(`services:
  plain: {image: i, ports: [80]}
  timed: {image: i, healthcheck: {timeout: 1m}}
  own: {image: i, healthcheck: {test: [CMD, own]}}
  off: {image: i, healthcheck: {test: [NONE]}}
  changed: {image: i}
`)
	c.text = "compose: {file: c.yaml, services: {changed: {ready: {command: changed}}}}"
	file, err := c.gather()
	if err != nil {
		t.Fatal(err)
	}
	file.ImageChecks = map[string]*firebreakv1.ReadinessCheck{}
	for _, name := range strings.Fields("plain timed own off changed") {
		file.ImageChecks[name+".replica.test"] = &firebreakv1.ReadinessCheck{
			Probe:   &firebreakv1.ReadinessCheck_Command{Command: &firebreakv1.Argv{Words: []string{"image"}}},
			Timeout: durationpb.New(40 * time.Second), Deadline: durationpb.New(99 * time.Hour),
		}
	}
	reading, err := Read(file, now)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, replica := range reading.Engagement.GetReplicas() {
		ready := replica.GetReady()
		got = append(got, fmt.Sprint(ready.GetCommand().GetWords(), ready.GetTimeout().AsDuration(), ready.GetDeadline().AsDuration()))
	}
	if want := []string{"[image] 40s 24h0m0s", "[image] 1m0s 24h0m0s", "[own] 30s 10m0s", "[] 30s 10m0s", "[changed] 0s 0s"}; !slices.Equal(got, want) {
		t.Errorf("the checks are %q, not %q", got, want)
	}
}

func TestPromise16AComposeKeyThatCannotBeHonouredIsNamedWithItsLine(t *testing.T) {
	const a = "services:\n  a:\n    image: i\n    " // On line 4.
	bomb := "x-0: &x0 {k: v}\n"
	for i := range maxItems {
		bomb += fmt.Sprintf("x-%d: &x%[1]d {<<: [%s]}\n", i+1, strings.Repeat(fmt.Sprintf("*x%d,", i), 9))
	}
	longKey := "x-k: &k\n  ? " + strings.Repeat("k", 1<<20) + "\n  : v\n"
	var many strings.Builder
	for i := range MaxReplicas + 1 {
		fmt.Fprintf(&many, "  s%d: {image: i}\n", i)
	}
	for text, want := range map[string]string{
		"":                                   `c.yaml:1: the file is empty`,
		"services: [":                        `c.yaml:1: not valid YAML`,
		"web: {image: i}":                    `c.yaml:1: unknown key "web"`,
		"services: {}":                       `c.yaml:1: no service runs`,
		"include: [b.yaml]":                  `c.yaml:1: include cannot be honoured`,
		"services:\n  a: {build: .}":         `c.yaml:2: build cannot be honoured`,
		"services:\n  a: {}":                 `c.yaml:2: a has no image`,
		"services:\n  localhost: {image: i}": `c.yaml:2: localhost.aliases: to every guest`,
		a + "privileged: true":               `c.yaml:4: privileged cannot be honoured`,
		a + "devices: [/dev/a]":              `c.yaml:4: devices cannot be honoured`,
		a + "extends: b":                     `c.yaml:4: extends cannot be honoured`,
		a + "extra_hosts: ['b:192.0.2.1']":   `c.yaml:4: extra_hosts cannot be honoured`,
		a + "network_mode: host":             `c.yaml:4: network_mode host cannot be honoured`,
		a + "environ: [A=b]":                 `c.yaml:4: unknown key "environ"`,
		a + "healthcheck: {tset: a}":         `c.yaml:4: unknown key "healthcheck.tset"`,
		a + "healthcheck: {test: [curl]}":    `c.yaml:4: healthcheck.test as a list`,
		a + "healthcheck: {interval: 5}":     `c.yaml:4: healthcheck.interval must be a duration`,
		a + "image: j":                       `c.yaml:4: image is already set on line 3`,
		a + "ports: !reset []":               `c.yaml:4: the tag !reset is not read`,
		a + "ports: ['80:http']":             `c.yaml:4: a.ports: "http" is not a port`,
		a + "command: a && b":                `c.yaml:4: a.command: no shell reads this`,
		a + "command: ${A":                   `c.yaml:4: command: "${" must start`,
		a + "user: ${A:?say who}":            `c.yaml:4: user: the variable A needs a value: say who`,
		a + "mem_limit: much":                `c.yaml:4: a limit on memory must be a size`,
		a + "cpus: NaN":                      `c.yaml:4: cpus must be a number`,
		a + "platform: windows/amd64":        `c.yaml:4: platform: only Linux`,
		a + "env_file: absent.env":           `c.yaml:4: env_file: absent.env: file does not exist`,
		a + "volumes: [./src:/src]":          `c.yaml:4: a writable bind mount cannot be honoured`,
		a + "volumes: [~/src:/src:ro]":       `c.yaml:4: "~/src": "~" is not expanded`,
		a + `volumes: ['C:\src:/src']`:       `c.yaml:4: volumes: "C:\\src:/src" is not SOURCE:TARGET`,
		a + "volumes: [./src:src:ro]":        `c.yaml:4: volumes: "src" must be a path`,
		a + "volumes: [data:/data]":          `c.yaml:4: volumes: "data" is not among`,
		a + "tmpfs: tmp":                     `c.yaml:4: tmpfs: "tmp" must be a path`,
		"services:\n\ta: {}":                 `c.yaml:2: not valid YAML: the line is indented with a tab`,
		"```yaml\nservices:":                 `c.yaml:1: not valid YAML: remove the Markdown fence`,
		a + "secrets: [s]":                   `c.yaml:4: secrets: "s" is not among`,
		a + "networks: [n]":                  `c.yaml:4: networks: "n" is not among`,
		a + "depends_on: [b]":                `c.yaml:4: no service is named "b"`,
		a + "depends_on: [a]":                `c.yaml:4: depends_on makes a cycle`,

		a + "volumes: [{type: Bind, target: /a}]":                                                                   `c.yaml:4: volumes.type: "Bind" is not`,
		a + "networks: {default: {ipv4_address: 192.0.2.1}}":                                                        `c.yaml:4: networks.ipv4_address cannot be honoured`,
		a + "depends_on: [b]\n  b: {image: i, profiles: [p]}":                                                       `c.yaml:4: a needs b, which does not run`,
		a + "container_name: b\n  b: {image: i}":                                                                    `c.yaml:5: b is already a replica's name or alias, at c.yaml:4`,
		a + "volumes: [d:/d]\nvolumes: {d: {external: true}}":                                                       `c.yaml:5: volumes.external cannot be honoured`,
		a + "volumes: [d:/d]\n  b: {image: i, volumes: ['d:/d']}\nvolumes: {d: }":                                   `c.yaml:5: the shared volume d cannot be honoured`,
		a + "user: '" + strings.Repeat("${A:-", 20) + strings.Repeat("}", 20) + "'":                                 `c.yaml:4: user: variables are nested more than 16 deep`,
		"services:\n" + many.String():                                                                               `e.yaml:3: compose: 65 services run, and the limit is 64`,
		bomb + a + "environment: *x15":                                                                              `the file is larger than the limit of 8 MiB`,
		bomb + a + "environment: *x200":                                                                             `is nested more than 16 deep`,
		longKey + a + "environment: {<<: [" + strings.Repeat("*k,", 9) + "]}":                                       `the file is larger than the limit of 8 MiB`,
		a + "healthcheck: {tset: a}\n  b: {image: i, depends_on: {a: {condition: service_completed_successfully}}}": `c.yaml:4: unknown key "healthcheck.tset"`,
		a + "environment: &loop {<<: *loop}":                                                                        `is nested more than 16 deep`,
	} {
		if _, err := composing(text).read(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.120q: got %v; want %s", text, err, want)
		}
	}
	doubling := "A=aaaaaaaa\n" + strings.Repeat("A=$A$A\n", 64)
	for text, want := range map[string]string{
		"compose: absent.yaml":                                `e.yaml:3: compose: absent.yaml: file does not exist`,
		"compose: {domain: a.test}":                           `e.yaml:3: compose: "file" is required`,
		"compose: {file: c.yaml, domain: 'a b'}":              `e.yaml:3: compose.domain:`,
		"compose: {file: c.yaml, env_file: absent}":           `e.yaml:3: compose: absent: file does not exist`,
		"compose: {file: c.yaml, env_file: bad}":              `bad:3: a line must be NAME=VALUE`,
		"compose: {file: c.yaml, env_file: doubling}":         `the variables come to more than the limit`,
		"compose: {file: c.yaml, skip: [b]}":                  `e.yaml:3: compose: the file has no service named "b"`,
		"compose: {file: c.yaml, services: {b: {}}}":          `e.yaml:3: compose: the file has no service named "b"`,
		"compose: {file: c.yaml, services: {a: {name: b}}}":   `e.yaml:3: unknown key "compose.services.a.name"`,
		"compose: {file: c.yaml, services: {a: {ports: 0}}}":  `e.yaml:3: a.ports: "0" is not a port`,
		"compose: c.yaml\nreplicas: [{name: a, template: t}]": `e.yaml:4: a is already a replica's name or alias, at c.yaml:2`,
	} {
		c := client{text: text, files: map[string]string{"c.yaml": a, "bad": "A='a\nb'\nhunter2 x", "doubling": doubling}}
		if _, err := c.read(); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v; want %s", text, err, want)
		}
	}
}

func TestComposeExpandsVariablesAsAShellDoes(t *testing.T) {
	for _, text := range []string{
		"$SET.${SET}x$SETx", "${UNSET:-d} ${EMPTY:-d} ${SET:-d}", "${UNSET-d} ${EMPTY-d} ${SET-d}", "${UNSET:+d} ${EMPTY:+d} ${SET:+d}",
		"${UNSET+d} ${EMPTY+d} ${SET+d}", "${SET:?} ${EMPTY?}", "${UNSET:-${EMPTY:-a $SET}} b", "5$ $", "${UNSET:-a:-b}",
	} {
		cmd := exec.Command("sh", "-c", `printf %s "`+text+`"`)
		cmd.Env = []string{"SET=$EMPTY", "EMPTY="}
		want, err := cmd.Output()
		if err != nil {
			t.Fatal(err)
		}
		c := composing("services: {a: {image: i, environment: {A: '" + text + "'}}}")
		c.env = map[string]string{"SET": "$EMPTY", "EMPTY": ""}
		if got := c.mustRead(t).Engagement.GetReplicas()[0].GetEnv()["A"]; got != string(want) {
			t.Errorf("%s: got %q; the shell got %q", text, got, want)
		}
	}
}

func TestEnvFilesAreReadAsComposeReadsThem(t *testing.T) {
	c := composing("services: {a: {image: i, env_file: [a.env, {path: raw.env, format: raw}]}}")
	c.env = map[string]string{"PASSED": "on"}
	c.files["raw.env"] = "# old line ends\rRAW='$A' # kept"
	c.files["a.env"] = "\ufeff" + strings.ReplaceAll(`# comment

A=plain # comment
export B = a#b
C="x\t$A\"\$A" # comment
D='$A\n'
E="two
lines"
F=
G: yaml
H= #x
PASSED
ABSENT
`, "\n", "\r\n")
	want := map[string]string{
		"A": "plain", "B": "a#b", "C": "x\tplain\"$A", "D": `$A\n`, "E": "two\nlines", "F": "", "G": "yaml", "H": "#x", "PASSED": "on", "RAW": "'$A' # kept",
	}
	if got := c.mustRead(t).Engagement.GetReplicas()[0].GetEnv(); !maps.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

func TestAnEngagementSaysWhoseEgressIsUnmediated(t *testing.T) {
	const outside, replica = "scope: {include: stage.test}\n", "replicas: [{name: a.test, template: t}]\n"
	for text, want := range map[string][]string{
		outside:           {"the target's own egress is unmediated"},
		replica:           {"!unmediated"},
		outside + replica: {"the egress of targets that are not replicas is unmediated"},
		outside + "staging: {sources: 192.0.2.1}":                  {"the target's own egress is unmediated"},
		outside + "staging: {sources: 192.0.2.1, proxy_secret: s}": {"!unmediated", "mediated only as far as it uses the forward proxy"},
	} {
		wantNotices(t, client{text: text}.mustRead(t).Engagement, want...)
	}
}

func FuzzCompose(f *testing.F) {
	f.Add(shopCompose, "POSTGRES_USER='shop'\nA=\"${B:-c}\"\n")
	f.Fuzz(func(t *testing.T, text, env string) {
		c := composing(text)
		c.files["db.env"] = env
		if reading, err := c.read(); err == nil && (len(reading.Recipes) == 0 || len(reading.Recipes) != len(reading.Engagement.GetReplicas())) {
			t.Errorf("%d recipes for %v", len(reading.Recipes), reading.Engagement)
		}
	})
}
