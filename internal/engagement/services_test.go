package engagement

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func readServices(text string) (*Reading, error) {
	return Read(&firebreakv1.EngagementFile{Filename: "e.yaml", Text: head + text, Files: map[string][]byte{
		"pay.yaml": []byte("openapi: 3.0.0\npaths: {/a: {get: {}, put: {}}}"), "bad.yaml": []byte("openapi: 3.0.0\npaths: {a: {}}"),
	}}, now)
}

func TestEveryKeyOfAServiceIsRead(t *testing.T) {
	reading, err := readServices(`services:
  - Mail.Test
  - {host: "db.test:5432", opaque: auto, mutating: deny, addresses: 10.1.0.0/16, limits: {requests_per_second: 5}}
  - {host: "https://pay.test", virtual: pay.yaml, mode: manual, rules: [{when: "path == '/a'", treat: deny}]}
  - host: sms.test
    routes:
      - {method: POST, path: "/send/{to}", status: 202, headers: {Set-Cookie: [a=1, b=2]}, json: {id: 7, ok: true}}
      - {path: /*, body: " as it is\n"}
`)
	testenv.Check(t, err)
	var got []string
	for _, s := range reading.Engagement.GetServices() {
		terms, v := s.GetTerms(), s.GetVirtual()
		got = append(got, strings.Join(strings.Fields(fmt.Sprintln(s.GetHost(), terms.GetMode(), terms.GetMutating(), terms.GetOpaque(), terms.GetAddresses(), len(terms.GetRules()),
			terms.GetLimits().GetRequestsPerSecond(), v.GetRouteCount(), v.GetFormat(), v.GetFilename(), v.GetAddress())), " "))
	}
	const want = `mail.test:80,443 auto manual manual [] 0 0 0
db.test:5432 auto deny auto [10.1.0.0/16] 0 5 0
https://pay.test manual auto deny [] 1 0 2 openapi pay.yaml 198.18.130.1
sms.test:80,443 auto auto deny [] 0 0 2 routes 198.18.130.2`
	if strings.Join(got, "\n") != want {
		t.Errorf("got\n%s", strings.Join(got, "\n"))
	}
	table, err := routes.Open(reading.Routes[reading.Engagement.GetServices()[3].GetVirtual().GetSha256()])
	testenv.Check(t, err)
	for method, want := range map[string]string{
		http.MethodPost: `202 map[Content-Type:[application/json] Set-Cookie:[a=1 b=2]] {"id":7,"ok":true}`,
		http.MethodGet:  "200 map[Content-Type:[text/plain; charset=utf-8]]  as it is\n",
	} {
		a := table.Answer(httptest.NewRequest(method, "/send/1", nil), nil)
		if got := fmt.Sprintf("%d %v %s", a.Status, a.Header, a.Body); got != want {
			t.Errorf("%s: got %q", method, got)
		}
	}
}

func TestPromise16MistakesInServicesAreErrorsWithTheirLine(t *testing.T) {
	route := func(text string) string { return "- {host: a.test, routes: [" + text + "]}" }
	var many strings.Builder
	for i := range maxVirtual + 1 {
		fmt.Fprintf(&many, "- {host: s%d.test, virtual: pay.yaml}\n", i)
	}
	for text, want := range map[string]string{
		// None of these may leave a real service where a virtual one was meant.
		"- {host: a.test, virtual: }":                               "e.yaml:4: services: a virtual service takes either",
		"- {host: a.test, routes: }":                                "e.yaml:4: services: a virtual service takes either",
		"- {host: a.test, virtaul: pay.yaml}":                       "e.yaml:4: ",
		"- {host: a.test, routes: []}":                              "e.yaml:4: services.routes is empty",
		"- {host: a.test, virtual: pay.yaml}\n- a.test:8443":        "e.yaml:5: services: a.test is listed twice",
		"- {host: a.test, virtual: /etc/passwd}":                    "e.yaml:4: services.virtual: its contents were not sent",
		"- {host: a.test, virtual: bad.yaml}":                       "bad.yaml:2: ",
		"- {host: a.test, virtual: pay.yaml, routes: [{path: /}]}":  "takes either",
		"- {virtual: pay.yaml}":                                     "e.yaml:4: services: ",
		"- {host: '*.a.test', virtual: pay.yaml}":                   "no wildcard and no path",
		"- {host: 198.51.100.1, virtual: pay.yaml}":                 "has one name",
		"- {host: a.test, virtual: pay.yaml, addresses: 10.0.0.1}":  "is for a real service",
		"- {host: a.test, virtual: pay.yaml, opaque: auto}":         "services.opaque",
		"- {host: a.test, mode: on}":                                "e.yaml:4: services.mode",
		"- {host: a.test, mutating: auto}\nenvironment: production": "e.yaml:4: services.mutating cannot be auto",
		"- board.firebreak.internal":                                "Firebreak's own",
		"- a.test\n- https://a.test/admin/*":                        "e.yaml:5: services: https://a.test/admin/* overlaps",
		"- 198.51.100.0/28\n- 198.51.100.5:443":                     "e.yaml:5: services: 198.51.100.5:443 overlaps",
		"- a.test\n- A.test":                                        "e.yaml:5: services: a.test:80,443 is listed twice",
		many.String():                                               "more than 250 are virtual",
		route("{method: GET}"):                                      "path",
		route("{path: a}"):                                          `must start with "/"`,
		route("{path: '/a?b=c'}"):                                   "takes no query",
		route("{path: /*/a}"):                                       "can only end a path",
		route("{path: /, method: GET POST}"):                        "is not one method",
		route("{path: /, status: 101}"):                             "from 200 to 599",
		route("{path: /, status: 204, body: x}"):                    "has no body",
		route("{path: /, body: {a: b}}"):                            "either body, which is text, or json",
		route("{path: /, body: a, json: b}"):                        "either body, which is text, or json",
		route("{path: /, headers: {Content-Length: 1}}"):            "the server's to set",
		route(`{path: /, headers: {A: "b\r\nC: d"}}`):               "e.yaml:4: ",
		route("{path: /, headers: [a]}"):                            "must hold names and values",
	} {
		if _, err := readServices("services:\n" + text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.100q: got %v, want %s", text, err, want)
		}
	}
}
