package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	replicaPending  = firebreakv1.ReplicaState_REPLICA_STATE_PENDING
	replicaStarting = firebreakv1.ReplicaState_REPLICA_STATE_STARTING
	replicaReady    = firebreakv1.ReplicaState_REPLICA_STATE_READY
	replicaDone     = firebreakv1.ReplicaState_REPLICA_STATE_DONE
	replicaFailed   = firebreakv1.ReplicaState_REPLICA_STATE_FAILED
)

func TestReplicasStartInOrderAndFollowTheirFile(t *testing.T) {
	w := shared(t)
	const file = `
		replicas:
			- name: db.replica.test
				aliases: [db]
				template: base
				command: %s
				ports: [%s]
				ready: {url: "http://db.replica.test:8080/"}
				seed:
					- sh -c 'until [ -e /go ]; do sleep 0.1; done; echo one | tee /seeded'
					- sh -c 'echo two | tee -a /seeded'
			- {name: migrate, template: base, job: true, depends_on: [db], command: echo migrated}
			- name: web.replica.test
				template: base
				depends_on: [migrate]
				env: {GREETING: %s, KEY: "key=${FIREBREAK_CREDENTIAL_PAY}"}
				user: nobody
				workdir: /tmp
				entrypoint: [sh, -c]
				command: ['echo "$GREETING from $USER in $PWD on $(hostname)" >&2; touch up; exec sleep 7200']
				ready: {command: test -e /tmp/up, interval: 100ms}
		services: [{host: "https://pay.test"}]
		credentials: [{name: pay, host: pay.test, as: bearer, secret: pay}, {name: tester, host: app.test, as: bearer, secret: tester}]
		scope: {include: [app.test]}`
	s := w.declareReplicas(t, file, rowServer, "8080", "hello")
	s.awaitState("db", replicaStarting, "running seed 1 of 2")
	s.awaitState("web.replica.test", replicaStarting, "waiting for migrate")
	equal(t, "the log of one that waits", s.log("web.replica.test"), "")
	contains(t, w.cli(t, s.args("wait", "--timeout", "1s")...).stderr, "not ready within 1s")
	contains(t, w.cli(t, s.args("snapshot")...).stderr, "db.replica.test is not ready")
	contains(t, w.cli(t, s.args("reset")...).stderr, "there is no initial snapshot")
	s.ok("cp", writeFile(t, "go", ""), "DB.replica.test.:/go")
	contains(t, s.ok("wait"), "db.replica.test", "ready", "198.1")

	equal(t, "a log", s.ok("logs", "db"), "listening\none\ntwo")
	equal(t, "another", s.log("web.replica.test"), "hello from nobody in /tmp on web\n")
	equal(t, "a file", s.ok("cp", "db:/seeded", "-"), "one\ntwo")
	equal(t, "a command", w.cli(t, s.args("exec", "web.replica.test", "--", "sh", "-c", "echo $GREETING $USER; exit 3")...), run{stdout: "hello nobody\n", exit: 3})
	for _, args := range [][]string{s.args("exec", "none", "--", "true"), s.args("logs", "none")} {
		contains(t, w.cli(t, args...).stderr, `no replica "none"`)
	}
	contains(t, w.cli(t, "replica", "list", "-e", s.engagement, "--branch", "none").stderr, `no branch "none"`)
	db, web := s.replica("db"), s.replica("web.replica.test")
	equal(t, "a job", s.describe("migrate").GetState(), replicaDone)
	equal(t, "its credentials", web.sh(`echo ${!FIREBREAK_CREDENTIAL_*} ${KEY%%_*}`), "FIREBREAK_CREDENTIAL_PAY key=firebreak_placeholder")
	var steps []string
	for _, e := range db.events("replica.start", "replica.seed", "replica.ready") {
		steps = append(steps, strings.TrimSuffix(e.GetReplica(), ".replica.test")+strings.TrimPrefix(e.GetKind(), "replica"))
	}
	equal(t, "the evidence", fmt.Sprint(steps), "[db.start db.seed db.seed db.ready migrate.start migrate.ready web.start web.ready]")
	seeded := db.program("tee", "-a", "/seeded")
	equal(t, "a seed's program", seeded.GetReplica()+" "+seeded.GetProcess().GetCommand(), "db.replica.test seed-2")

	t.Run("AnAgentGetsInOnlyThroughTheNetwork", func(t *testing.T) {
		insides := []string{"hello", "/seeded", "migrated", "/tmp/up"}
		agent := w.as(t, w.token(t, "default", "agent", "-e", s.engagement), "")
		_, err := agent.Exec(t.Context(), db.GetId(), shell("true"))
		wantCode(t, err, codes.NotFound, "no sandbox")
		_, err = agent.ReadFile(t.Context(), db.path("/seeded"), &strings.Builder{})
		wantCode(t, err, codes.NotFound, "no sandbox")
		shown, err := agent.Engagements.GetEngagement(t.Context(), &firebreakv1.GetEngagementRequest{Name: s.engagement})
		check(t, err)
		listed, err := agent.Engagements.ListEngagements(t.Context(), &firebreakv1.ListEngagementsRequest{})
		check(t, err)
		contains(t, w.ok(t, "engagement", "show", s.engagement, "--json"), insides...)
		for _, text := range []string{shown.String(), listed.String()} {
			contains(t, text, "web.replica.test", "8080")
			if i := slices.IndexFunc(insides, func(inside string) bool { return strings.Contains(text, inside) }); i >= 0 {
				t.Errorf("an agent saw %q", insides[i])
			}
		}
		// Not even an admin may part one from its set.
		wantCode(t, w.DeleteSandbox(t.Context(), db.GetId()), codes.NotFound, "no sandbox")
		_, errs := w.tryFork(t, forkOf(db.GetId(), 1))
		wantCode(t, errs[0], codes.NotFound, "no sandbox")
		equal(t, "sandboxes", len(w.sandboxes(t, &firebreakv1.ListSandboxesRequest{Engagement: s.engagement})), 0)
		for found, err := range w.ListSnapshots(t.Context(), &firebreakv1.ListSnapshotsRequest{Engagement: s.engagement}) {
			t.Errorf("listed %v, %v", found, err)
		}
	})

	// Only what has changed inside is started again.
	address := s.describe("web.replica.test").GetAddress()
	db.update(file, rowServer, "8080, 8081", "goodbye")
	s.await()
	equal(t, "the VM whose ports changed", s.describe("db").GetSandbox(), db.GetId())
	equal(t, "the log of the other", s.log("web.replica.test"), "goodbye from nobody in /tmp on web\n")
	equal(t, "its address", s.describe("web.replica.test").GetAddress(), address)
	web = s.replica("web.replica.test")
	db.update("scope: {include: []}")
	for _, g := range []guest{db, web} {
		g.awaitEvent("sandbox.end", func(e *firebreakv1.Event) bool {
			return e.GetSandbox() == g.GetId() && e.GetReplica() == g.GetReplica()
		})
	}
}

func TestAReplicaThatWillNotBeReadySaysWhy(t *testing.T) {
	w := shared(t)
	s := w.declareReplicas(t, `
		replicas:
			- {name: exits, template: base, command: %s, ports: [80]}
			- {name: deaf, template: base, command: sleep 7200, ports: [80], ready: {tcp: 80, deadline: 200ms}}
			- {name: unseeded, template: base, seed: [no-such-program]}`,
		words("sh", "-c", `printf 'bad \033[2Jsetting\n'; exit 3`))
	contains(t, s.awaitState("exits", replicaFailed, "its command exited with 3").GetLogTail(), "setting")
	s.awaitState("deaf", replicaFailed, "did not pass within 200ms: dial tcp4")
	contains(t, s.awaitState("unseeded", replicaFailed, "seed 1 exited with 127").GetLogTail(), "no-such-program: command not found")

	r := w.cli(t, s.args("wait")...)
	contains(t, r.stderr, "the replica exits will not be ready", "the log of exits ends:", "setting")
	if r.exit != 1 || strings.Contains(r.stdout+r.stderr, "\033") {
		t.Errorf("waiting: %+v", r)
	}
	exits := s.replica("exits")
	equal(t, "a look inside", exits.sh("hostname"), "exits")
	equal(t, "failures in the evidence", len(exits.events("replica.fail")), 3)
	seen, err := w.as(t, w.token(t, "default", "agent", "-e", s.engagement), "").ListReplicas(t.Context(), s.engagement, "")
	check(t, err)
	if len(seen) != 3 || slices.ContainsFunc(seen, func(r *firebreakv1.Replica) bool { return r.GetLogTail() != "" }) {
		t.Errorf("an agent saw %v", seen)
	}

	// A set that does not fit takes no room.
	exits.update(`
		replicas:
			- {name: plain, template: base}
			- {name: choosy, template: base, node_labels: {gpu: large}}`)
	equal(t, "the VM of the one that would fit", s.awaitState("plain", replicaPending, "choosy: ").GetSandbox(), "")
	contains(t, w.cli(t, s.args("exec", "choosy", "--", "true")...).stderr, "has no VM", "labels")
}
