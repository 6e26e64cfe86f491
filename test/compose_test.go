package test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"google.golang.org/grpc/codes"
)

// project writes files, given as pairs of path and text, and returns their directory.
func project(t *testing.T, pairs ...string) string {
	t.Helper()
	dir := t.TempDir()
	for i := 0; i < len(pairs); i += 2 {
		path := filepath.Join(dir, pairs[i])
		check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(pairs[i+1]), 0o644)))
	}
	return dir
}

// addHealthcheck gives one to an image in a registry of the lab's.
func (w *world) addHealthcheck(t *testing.T, image string, test ...string) {
	t.Helper()
	transport := &http.Transport{DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return w.Host.Dial(ctx, address) }}
	defer transport.CloseIdleConnections()
	ref, err := name.ParseReference(image)
	check(t, err)
	old, err := remote.Image(ref, remote.WithTransport(transport))
	check(t, err)
	file, err := old.ConfigFile()
	check(t, err)
	file.Config.Healthcheck = &v1.HealthConfig{Test: test}
	checked, err := mutate.Config(old, file.Config)
	check(t, err)
	check(t, remote.Write(ref, checked, remote.WithTransport(transport)))
}

// sql runs statements in the database shop, from a guest that has bash but no psql. It returns the text
// between angle brackets in the answer, or PostgreSQL's error.
func (g guest) sql(host, statements string) string {
	g.t.Helper()
	framed := func(kind, body string) string {
		return kind + string(binary.BigEndian.AppendUint32(nil, uint32(len(body)+4))) + body
	}
	var escaped strings.Builder
	for _, b := range []byte(framed("", "\x00\x03\x00\x00user\x00postgres\x00database\x00shop\x00\x00") + framed("Q", statements+"\x00") + framed("X", "")) {
		fmt.Fprintf(&escaped, `\x%02x`, b)
	}
	return g.sh(`exec 3<>/dev/tcp/%s/5432 && printf '%s' >&3 && tr -c ' -~' '\n' <&3 | grep -oE '<<.*>>|relation .* does not exist'`, host, &escaped)
}

func TestAComposeFileComesUpAcrossHostsAndIsResetAndForkedAsOne(t *testing.T) {
	w := twoHosts(t)
	registry := w.registry(t, "nginx", "postgres")
	w.addHealthcheck(t, registry+"/nginx", "CMD-SHELL", "wget -qO /tmp/checked http://127.0.0.1/")
	s := replicaSet{t, w, uniqueName("compose"), "main"}
	dir := project(t, "e.yaml", fileFrom(s.engagement, `
		compose:
			file: app/compose.yaml
			services:
				web: {node_labels: {name: host1}, disk: 256MiB}
				db: {node_labels: {name: host2}, disk: 256MiB}`),
		"app/.env", "REGISTRY="+registry+"\n",
		"app/sites/shop.conf", "server { listen 80; listen 8081; root /srv; }",
		"app/items.sql", "create table items (name text); insert into items values ('seeded');",
		"app/compose.yaml", `services:
  web:
    image: ${REGISTRY}/nginx
    command: [sh, -c, "echo reached | nc db 5432 && exec nginx -g 'daemon off;'"]
    restart: always
    ports: ["8080:80"]
    expose: [8081]
    volumes: [./sites:/etc/nginx/conf.d:ro]
    configs: [{source: page, target: /srv/index.html}]
    mem_limit: 256m
    depends_on:
      db: {condition: service_healthy}
  db:
    image: ${REGISTRY}/postgres
    environment: {POSTGRES_DB: shop}
    ports: [5432]
    volumes: [data:/var/lib/postgresql/data, ./items.sql:/docker-entrypoint-initdb.d/items.sql:ro]
    mem_limit: 256m
    healthcheck: {test: [CMD, pg_isready, -q, -d, shop], interval: 10s}
volumes: {data: }
configs: {page: {content: Welcome to the shop.}}
`)
	t.Cleanup(func() { _, _ = w.CloseEngagement(context.Background(), s.engagement) })
	created := w.cli(t, "engagement", "create", "-f", dir+"/e.yaml")
	if created.exit != 0 {
		t.Fatalf("%+v", created)
	}
	contains(t, created.stderr, "db.replica.test: reading layer 1")
	equal(t, "notes on restart", strings.Count(created.stderr, "app/compose.yaml:5: restart is left out"), 1)
	contains(t, w.ok(t, "engagement", "show", s.engagement), "web.replica.test: address 198.18.129.1", "depends on    db.replica.test")
	g := s.sandbox()
	s.ok("wait")
	web := s.replica("web.replica.test")
	equal(t, "hosts", web.GetNode()+" "+s.describe("db.replica.test").GetNode(), "host1 host2")
	equal(t, "what the mount left", web.sh("ls /etc/nginx/conf.d"), "shop.conf")
	equal(t, "what the image's own check fetched", web.sh("cat /tmp/checked"), "Welcome to the shop.")
	equal(t, "the page", g.sh("curl -sS http://web.replica.test/"), "Welcome to the shop.")
	equal(t, "the exposed port, from inside", web.sh("wget -qO- http://127.0.0.1:8081/"), "Welcome to the shop.")
	_, command := g.try("exec 3<>/dev/tcp/web/8081")
	contains(t, denials(command), "only the declared ports")

	const items = "select '<<' || string_agg(name, ' ') || '>>' from items"
	equal(t, "the rows, from the peer", web.sql("db", items), "<<seeded>>")
	vm := s.describe("db.replica.test").GetSandbox()
	if again := w.cli(t, "engagement", "update", "-f", dir+"/e.yaml"); again.exit != 0 || strings.Contains(again.stderr, "layer") {
		t.Errorf("an update that changes nothing: %+v", again)
	}
	s.ok("exec", "db.replica.test", "--", "psql", "shop", "-c", "drop table items")
	equal(t, "its VM after that update", s.describe("db.replica.test").GetSandbox(), vm)
	equal(t, "after the drop", g.sql("db", items), `relation "items" does not exist`)
	s.ok("reset")
	equal(t, "after the reset", g.sql("db", items), "<<seeded>>")

	req := forkOf(g.GetId(), 3)
	req.WithReplicas = true
	children := w.fork(t, req)
	for i, child := range children {
		child.sql("db.replica.test", fmt.Sprintf("insert into items values ('row%d'); %s", i, items))
	}
	for i, child := range children {
		want := fmt.Sprintf("<<seeded row%d>>", i)
		equal(t, "a branch's rows", child.sql("db.replica.test", items), want)
		equal(t, "a branch's rows, from the peer", child.replicas().replica("web.replica.test").sql("db", items), want)
	}
	equal(t, "main's rows", g.sql("db", items), "<<seeded>>")
}

func TestTheServerOpensNothingThatAComposeFileNames(t *testing.T) {
	w := shared(t)
	dir := project(t, "compose.yaml", "services: {a: {image: 'oci:absent'}}", "e.yaml", fileFrom("unbuilt", "compose: compose.yaml"))
	_, err := w.CreateEngagement(t.Context(), "e.yaml", fileFrom("unbuilt", "compose: %s/compose.yaml", dir))
	wantCode(t, err, codes.InvalidArgument, "the server opens no file")
	_, err = w.CreateEngagement(t.Context(), "e.yaml", fileFrom("unbuilt", "replicas: [{name: a.test, template: base, files: [{from: %s, to: /a}]}]", dir))
	wantCode(t, err, codes.InvalidArgument, "e.yaml:4: the client must build a template for a.test")

	contains(t, w.cli(t, "engagement", "create", "-f", dir+"/e.yaml").stderr, "compose.yaml:1: the template of a.replica.test: image oci:absent")
	contains(t, w.cli(t, "engagement", "show", "unbuilt").stderr, "no engagement")
}
