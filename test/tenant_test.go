package test

import (
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/lab/idp"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// newTenant returns a new one's name, and the world as its admin sees it.
func (w *world) newTenant(t *testing.T, terms ...string) (string, *world) {
	t.Helper()
	name := w.ok(t, "tenant", "create", uniqueName("acme"))
	if len(terms) > 0 {
		w.ok(t, append([]string{"tenant", "update", name}, terms...)...)
	}
	return name, w.as(t, w.token(t, name, "admin"), "")
}

func TestATenantKeepsToItsQuotaAndItsHostsAndIsBilled(t *testing.T) {
	w := twoHosts(t)
	tenant, admin := w.newTenant(t, "--sandboxes", "3", "--snapshots", "1", "--node-label", "name=host2")
	contains(t, w.ok(t, "tenant", "update", tenant, "--memory", "4GiB"), "sandboxes       3", "4096MiB", "name=host2", "no limit")
	capped := admin.engagementFrom(t, "caps: {sandboxes: 2, ttl: 10m}")
	for _, req := range []*firebreakv1.CreateSandboxRequest{{Engagement: capped, Persistent: true}, {Engagement: capped, Ttl: durationpb.New(time.Hour)}} {
		_, err := admin.CreateSandbox(t.Context(), req)
		wantCode(t, err, codes.FailedPrecondition, "cap on a TTL is 10m")
	}
	g := admin.create(t, &firebreakv1.CreateSandboxRequest{Engagement: capped})
	equal(t, "its host", g.GetNode(), "host2")
	if left := time.Until(g.GetExpireTime().AsTime()); left > 10*time.Minute {
		t.Errorf("the default TTL gave it %s", left)
	}
	fork := w.cli(t, "--tenant", tenant, "sandbox", "fork", g.GetId(), "-n", "3")
	equal(t, "children", len(strings.Fields(fork.stdout)), 1)
	contains(t, fork.stderr, "the engagement's cap is 2 sandboxes")
	other := admin.create(t, &firebreakv1.CreateSandboxRequest{Engagement: admin.engagement(t)})
	_, err := admin.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: other.GetEngagement()})
	wantCode(t, err, codes.ResourceExhausted, "the tenant's quota is 3 sandboxes")
	g.snapshot("")
	w.ok(t, "--tenant", tenant, "board", "post", "-e", capped, "notes", "billed")
	contains(t, w.cli(t, "--tenant", tenant, "sandbox", "snapshot", other.GetId()).stderr, "the tenant's quota is 1 snapshots")

	eventually(t, func() error {
		reply, err := admin.Tenants.GetUsage(t.Context(), &firebreakv1.GetUsageRequest{PageSize: 1})
		total := reply.GetTotal()
		if err != nil || total.GetVmSeconds() == 0 || total.GetEvents() == 0 || total.GetListenerBytes() == 0 {
			return fmt.Errorf("usage: %v, %w", reply, err)
		}
		equal(t, "what it has", fmt.Sprint(total.GetSandboxes(), total.GetCpus(), total.GetMemoryMib(), total.GetDiskMib(), total.GetSnapshots()), "3 3 1536 12288 1")
		equal(t, "a page", fmt.Sprint(len(reply.GetEngagements()), reply.GetNextPageToken() != ""), "1 true")
		if most := 3 * time.Since(g.GetCreateTime().AsTime()).Seconds(); total.GetVmSeconds() > most || total.GetMemoryMibSeconds() < 511*total.GetVmSeconds() {
			t.Errorf("it is billed %v, for at most %.0f seconds", total, most)
		}
		return nil
	})
	contains(t, w.ok(t, "tenant", "usage", tenant), capped, other.GetEngagement(), "VM-HOURS")

	w.ok(t, "tenant", "update", tenant, "--calls-per-second", "2")
	eventually(t, func() (err error) {
		for range 10 {
			if _, err = admin.GetTenant(t.Context()); err != nil {
				wantCode(t, err, codes.ResourceExhausted, "2 calls a second")
				return nil
			}
		}
		return errors.New("no call was refused")
	})
	for _, name := range []string{capped, other.GetEngagement()} {
		w.ok(t, "--tenant", tenant, "engagement", "close", name)
	}
}

func TestATenantsRequestsWaitForItsQuotaAndNoOthersDo(t *testing.T) {
	t.Parallel()
	w := shared(t)
	flooded, quiet := w.site(t, nil), w.site(t, nil)
	const file, each = `scope: {include: [%[1]s], exclude: ["https://%[1]s/closed"]}`, 30
	tenant, admin := w.newTenant(t, "--requests-per-second", "2")
	contains(t, w.ok(t, "tenant", "show", tenant), "2 a second")
	flooders, neighbour := []standIn{admin.standIn(t, file, flooded.name), admin.standIn(t, file, flooded.name)}, w.standIn(t, file, quiet.name)

	// Its engagements have one quota, which a connection and a request each count against.
	began := time.Now()
	first := flooders[0].begin(http.MethodGet, flooded.url("/"), "")
	flooders[1].get(flooded.url("/")).passed(t)
	(<-first).passed(t)
	if took := time.Since(began); took < 3*time.Second/2 {
		t.Errorf("two connections and their requests took %s", took)
	}

	// Over one connection, which its first request has made. One that is denied counts too.
	flooder := flooders[0].over(t, lab.HTTP2)
	flooder.get(flooded.url("/")).passed(t)
	began = time.Now()
	for range 4 {
		equal(t, "an excluded path", flooder.get(flooded.url("/closed")).status, http.StatusForbidden)
	}
	if took := time.Since(began); took < 3*time.Second/2 {
		t.Errorf("four denials took %s", took)
	}
	before := flooded.secure.Count()
	var flood []<-chan answer
	for range 2 * each {
		flood = append(flood, flooder.begin(http.MethodGet, flooded.url("/"), ""))
	}
	for range each {
		neighbour.get(quiet.url("/")).passed(t)
	}
	if passed := flooded.secure.Count() - before; passed >= each {
		t.Errorf("%d of the flood passed during %d requests of another tenant", passed, each)
	}
	w.ok(t, "tenant", "update", tenant, "--requests-per-second", "0")
	for _, request := range flood {
		(<-request).passed(t)
	}

	// What waits is judged when its turn comes.
	w.ok(t, "tenant", "update", tenant, "--requests-per-second", "1")
	flooder.update(file, flooded.name) // Which returns once the proxy has read the quota too.
	flood = nil
	for range 2 * each {
		flood = append(flood, flooder.begin(http.MethodGet, flooded.url("/"), ""))
	}
	flooder.update(`scope: {include: [%[1]s], exclude: ["https://%[1]s/*"]}`, flooded.name)
	before = flooded.secure.Count()
	w.ok(t, "tenant", "update", tenant, "--requests-per-second", "0")
	for _, request := range flood {
		<-request
	}
	if passed := flooded.secure.Count() - before; passed > 1 { // One may have been on its way.
		t.Errorf("%d requests passed after their exclusion", passed)
	}
}

func TestAdministrativeCallsGoToALogThatVerifies(t *testing.T) {
	w := shared(t)
	tenant, admin := w.newTenant(t, "--cpus", "7")
	secret, name := admin.newSecret(t, ""), admin.engagement(t)
	made, err := admin.Tenants.CreateToken(t.Context(), &firebreakv1.CreateTokenRequest{Role: firebreakv1.Role_ROLE_AUDITOR, Description: "\x1b[2Jclear"})
	check(t, err)
	wantCode(t, admin.DeleteSecret(t.Context(), "absent"), codes.NotFound, "")

	log := w.ok(t, "--tenant", tenant, "audit", "list")
	contains(t, log, fmt.Sprintf(`SetSecret {"name":%q} by admin tok-`, secret.name), `"name":"`+name+`"`, made.GetToken().GetId(), "DeleteSecret NotFound", "by platform", "from 127.0.0.1:")
	platform := w.ok(t, "audit", "list", "--platform")
	contains(t, platform, fmt.Sprintf(`CreateTenant {"name":%q}`, tenant), `"cpus":7`)
	for _, private := range []string{secret.value, made.GetSecret(), "\x1b", "UpdateTenant"} {
		if strings.Contains(log, private) {
			t.Errorf("the tenant's log has %q", private)
		}
	}
	if others := platform + w.ok(t, "audit", "list"); strings.Contains(others, strconv.Quote(secret.name)) {
		t.Error("another log has the tenant's calls")
	}
	for _, err := range admin.Audit(t.Context(), &firebreakv1.StreamAuditRequest{Platform: true}) {
		wantCode(t, err, codes.PermissionDenied, "platform")
	}

	key := writeFile(t, "key", w.ok(t, "evidence", "key"))
	for _, which := range []string{"--tenant=" + tenant, "--platform"} {
		w.ok(t, "audit", "export", which, "-o", key+".bundle")
		w.ok(t, "evidence", "verify", key+".bundle", "--key", key)
		data, err := os.ReadFile(key + ".bundle")
		check(t, err)
		data[len(data)/2] ^= 1
		check(t, os.WriteFile(key+".bundle", data, 0o600))
		equal(t, "a changed bundle's status", w.cli(t, "evidence", "verify", key+".bundle", "--key", key).exit, 1)
	}
}

func TestPeopleAndWorkloadsSignIn(t *testing.T) {
	w := twoHosts(t)
	tenant, admin := w.newTenant(t)
	name, provider := admin.engagement(t), idp.New("")
	provider.URL, provider.Person = "https://"+w.site(t, provider).addr, map[string]any{"sub": "person-1", "groups": []string{"security", "leads"}}
	scheduler := w.servicesIn(pki.Scheduler)[0]
	ca, err := w.CA.WriteFile(scheduler.Config.Dir)
	check(t, err)
	w.reconfigure(t, func(c *service.Config) {
		c.Scheduler.OIDC = []service.OIDCIssuer{{Issuer: provider.URL, Audience: "firebreak", CAFile: filepath.Base(ca), Rules: []service.OIDCRule{
			{Claims: map[string]string{"groups": "security"}, Tenant: tenant, Role: "auditor"},
			{Claims: map[string]string{"groups": "leads"}, Tenant: tenant, Role: "operator"},
			{Claims: map[string]string{"sub": "ci"}, Tenant: tenant, Role: "agent", Engagement: name, TTL: time.Hour},
		}}}
	}, scheduler)
	login := func(args ...string) run {
		cmd := w.access.Command(t.Context(), append([]string{"login"}, args...)...)
		cmd.Env = append(cmd.Env, "SSL_CERT_FILE="+ca)
		return w.finish(t, cmd)
	}

	person := login("--issuer", provider.URL, "--client-id", "firebreak", "--role", "operator")
	contains(t, person.stderr, "LAB-CODE")
	user, err := w.as(t, person.stdout, "").Console.GetConsoleUser(t.Context(), &firebreakv1.GetConsoleUserRequest{})
	check(t, err)
	equal(t, "who that is", fmt.Sprint(user.GetToken().GetTenant(), " ", user.GetToken().GetRole(), " ", user.GetToken().GetSubject()), tenant+" ROLE_OPERATOR person-1")
	file := writeFile(t, "id", provider.Token(provider.Person))
	contains(t, login("--id-token-file", file).stderr, "choose with --tenant and --role")
	contains(t, login("--id-token-file", file, "--role", "admin").stderr, "can only be auditor in "+tenant+", or operator")
	contains(t, login("--id-token-file", writeFile(t, "id", provider.Token(nil))).stderr, "no rule")

	var workload struct{ ID, Role, Engagement, Token string }
	check(t, json.Unmarshal([]byte(login("--json", "--id-token-file", writeFile(t, "id", provider.Token(map[string]any{"sub": "ci"}))).stdout), &workload))
	equal(t, "the workload's", workload.Role+" "+workload.Engagement, "agent "+name)
	_, err = w.as(t, workload.Token, "").Engagements.GetEngagement(t.Context(), &firebreakv1.GetEngagementRequest{Name: name})
	check(t, err)
	contains(t, w.ok(t, "--tenant", tenant, "audit", "list"), "SignIn", "person-1", workload.ID)
}

func TestTheFirstTokenStaysRevoked(t *testing.T) {
	w := private(t)
	check(t, w.startCluster(1, 0, nil))
	config, err := w.access.Config()
	check(t, err)
	second := w.as(t, w.token(t, "default", "platform"), "")
	w.ok(t, "token", "revoke", strings.Split(config.Token, "_")[2])
	scheduler := w.servicesIn(pki.Scheduler)[0]
	scheduler.Stop()
	second.revive(t, scheduler)
	contains(t, w.cli(t, "tenant", "list").stderr, "revoked")
}

func TestAHarnessKeepsToTheEvidenceQuota(t *testing.T) {
	t.Parallel()
	w := shared(t)
	tenant, admin := w.newTenant(t, "--evidence", "1MiB")
	name := admin.engagement(t)
	var err error
	for i := 0; i < 32 && err == nil; i++ {
		text := make([]byte, 64<<10)
		rand.Read(text)
		err = admin.RecordTrajectory(t.Context(), &firebreakv1.RecordTrajectoryRequest{Engagement: name, Steps: []*firebreakv1.Step{{Kind: "text", Text: hex.EncodeToString(text)}}})
		w.ok(t, "--tenant", tenant, "events", "-e", name) // So that the monitor has it.
	}
	wantCode(t, err, codes.ResourceExhausted, "evidence quota of 1 MiB")
	w.ok(t, "--tenant", tenant, "engagement", "close", name)
}
