package policy_test

import (
	"testing"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

func TestTheModelChannelPassesOnlyWhatItReads(t *testing.T) {
	e, to := withChannels(t, app, nil), via("model.test")
	unread := []string{
		"POST /v1/messages/batches||{}", "POST /v1/batches||{}", "POST /v1/files||a", "POST /v1/threads/t/messages||{}", "POST /v1/threads/t/runs||{}", "PUT /v1/messages||{}",
		"POST /v1/batches;/v1/messages||{}", "POST /v1/batches%3f/responses||{}", "POST /v1/responses/../responses||{}", "POST //v1/messages||{}", "POST /v1/messages/||{}",
		"POST /V1/Messages||{}", "POST /v1/messages|X-Original-URL: /v1/batches||{}", "POST /v1/messages|X-HTTP-Method-Override: PUT||{}",
		"GET /v1/messages||{}", "GET /v1/batches?_method=POST", "GET /v1/responses|Upgrade: websocket",
	}
	checkAll(t, e, to, map[string][]string{
		"model allow": {"GET /v1/models", "HEAD /"},
		"model allow mutating": {
			"POST /v1/messages?beta=true||{}", "POST /v1/messages/count_tokens||{}", "POST /openai/deployments/gpt-4.1/chat/completions||{}", "POST /v1/responses||{}",
		},
		"model deny: channels.model.paths": unread,
	})

	with(e, policy.ChannelModel, policy.Terms{Hosts: set(t, "model.test"), Paths: set(t, "https://model.test/v1/e* https://model.test/v1/messages"), ProviderTools: []string{"web_search"}})
	checkAll(t, e, to, map[string][]string{"model allow mutating": {"POST /v1/embeddings||{}"}, "model deny": {"POST /v1/e/../batches||{}"}})
	calling := func(call policy.Call) policy.Flow {
		return changed(asking(t, to, "POST /v1/messages||{}"), func(f *policy.Flow) { f.Call = call })
	}
	check(t, e, calling(policy.Call{Uses: []string{"web_search"}}), "model allow mutating")
	check(t, e, calling(policy.Call{Uses: []string{"web_search", "mcp"}}), "model deny: field, mcp; ")
	check(t, e, calling(policy.Call{Unreadable: "it is odd"}), "model deny: it is odd")
}

func TestTheCollectorIsForSandboxesWhateverTheModelChannelSays(t *testing.T) {
	e := with(engagement(t, app), policy.ChannelModel, policy.Terms{Mode: policy.Deny, Limit: policy.Limit{Egress: 1}})
	to := flow(policy.TCP, guestnet.Collector.String(), 4318, guestnet.CollectorName)
	check(t, e, to, "model allow")
	check(t, e, port(to, 22), "model deny")
	check(t, e, holding(to, policy.Opaque, "a"), "model deny")
	check(t, e.As(policy.Origin{Replica: "web.test"}), to, "forbidden deny")
	check(t, e.As(policy.Origin{Staging: true}), to, "forbidden deny")
	check(t, e.As(policy.Origin{Build: true}), to, "model deny")
	if budgets := e.Budgets(policy.ChannelModel, to); len(budgets) > 0 {
		t.Errorf("spans draw on %v", budgets)
	}
}
