package test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// The console's own package walks the routes that are not calls.
func TestEveryCallOfTheConsoleRefusesStrangers(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	hold, _ := s.held(app.url("/cart"), "qty=1")
	const engagement, byID, halt = `{"engagement": "NAME"}`, `{"id": "HOLD"}`, `{"target": {"engagement": "NAME"}, "reason": "x"}`
	// A call that names nothing is sent with the other tenant's name in its header alone.
	rules := map[string]struct {
		body     string
		auditors bool
	}{
		"GetConsoleUser": {"{}", true}, "ListTenants": {"{}", false}, "ListEngagements": {"{}", true}, "ListHalts": {"{}", true},
		"GetEngagement": {`{"name": "NAME"}`, true}, "ListSandboxes": {engagement, true}, "ListBranches": {engagement, true}, "ListReplicas": {engagement, true},
		"QueryEvents": {engagement, true}, "ListDestinations": {engagement, true}, "ListHolds": {engagement, true}, "GetHold": {byID, true},
		"ListGrants": {engagement, true}, "ListTopics": {engagement, true}, "ReadMessages": {engagement, true}, "ListCallbackNames": {engagement, true},
		"ApproveHold": {byID, false}, "DenyHold": {byID, false}, "RevokeGrant": {`{"engagement": "NAME", "id": "grant-1"}`, false},
		"Pause": {halt, false}, "Resume": {halt, false}, "Kill": {halt, false}, "PostMessage": {`{"engagement": "NAME", "topic": "t", "text": "x"}`, false},
	}
	origin, tenant := w.consoleURL(t), w.ok(t, "tenant", "create", uniqueName("acme"))
	token := w.token(t, "default", "auditor")
	nobody, auditor, stranger := w.visitor(t, origin), w.visitor(t, origin).signIn("token", token), w.visitor(t, origin).signIn("token", w.token(t, tenant, "admin"))
	agent := fmt.Sprintf(`{"token": %q}`, w.token(t, "default", "agent", "-e", s.GetEngagement()))
	equal(t, "an agent's sign-in", nobody.send(http.MethodPost, "/session", agent).status, http.StatusForbidden)
	theirs, missing := strings.NewReplacer("NAME", s.GetEngagement(), "HOLD", hold.GetId()), strings.NewReplacer("NAME", "no-such", "HOLD", "hold-none")

	relayed := regexp.MustCompile(`"(\w+)": +(?:read|act)\(`).FindAllStringSubmatch(read(t, "services/monitor/internal/console/relay.go"), -1)
	equal(t, "the calls that have rules", len(rules), len(relayed))
	for _, match := range relayed {
		call := match[1]
		rule, known := rules[call]
		if !known {
			t.Errorf("%s has no rule", call)
			continue
		}
		ask := func(v *visitor, names *strings.Replacer, tenant string) answer {
			return v.send(http.MethodPost, "/api/"+call, names.Replace(rule.body), "Firebreak-Tenant", tenant)
		}
		equal(t, call+" with no session", ask(nobody, theirs, "default").status, http.StatusUnauthorized)
		equal(t, "whether an auditor is refused "+call, ask(auditor, theirs, "").status == http.StatusForbidden, !rule.auditors)
		if got := ask(stranger, theirs, "default"); got.status != http.StatusNotFound && got.status != http.StatusForbidden {
			t.Errorf("%s in another tenant: %v", call, got)
		}
		got, want := ask(stranger, theirs, ""), ask(stranger, missing, "")
		if got.status != want.status || strings.NewReplacer(s.GetEngagement(), "no-such", hold.GetId(), "hold-none").Replace(got.body) != want.body || strings.Contains(got.body, s.GetId()) {
			t.Errorf("%s of another tenant's: %v; of what is missing: %v", call, got, want)
		}
	}
	equal(t, "the hold", w.holdState(t, hold), firebreakv1.HoldState_HOLD_STATE_PENDING)
	equal(t, "the engagement", w.engagementState(t, s.GetEngagement()), firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING)
	s.deny(hold)

	w.ok(t, "token", "revoke", strings.Split(token, "_")[2])
	eventually(t, func() error {
		if got := auditor.send(http.MethodPost, "/api/ListHalts", "{}"); !strings.Contains(got.body, "the session has ended") {
			return fmt.Errorf("a revoked token's session gets %v", got)
		}
		return nil
	})
}
