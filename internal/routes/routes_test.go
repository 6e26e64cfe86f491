package routes

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func sample(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	testenv.Check(t, err)
	return string(data)
}

func tableOf(t *testing.T, document string) (*Table, *List) {
	t.Helper()
	list, err := new(Reader).Read("api", []byte(document), "rates.test")
	testenv.Check(t, err)
	table, err := Open(list.Data)
	testenv.Check(t, err)
	return table, list
}

// ask takes "METHOD TARGET|Header: value|body", and gives the status, the headers and the body on one line.
func ask(table *Table, request string) string {
	parts := append(strings.Split(request, "|"), "", "")
	method, target, _ := strings.Cut(parts[0], " ")
	r := httptest.NewRequest(method, target, nil)
	if name, value, ok := strings.Cut(parts[1], ": "); ok {
		r.Header.Set(name, value)
	}
	a := table.Answer(r, []byte(parts[2]))
	if what := a.Header.Get(UnmatchedHeader); what != "" {
		return fmt.Sprintf("%d unmatched %s: %s", a.Status, what, strings.TrimSpace(string(a.Body)))
	}
	text := fmt.Sprint(a.Status)
	for _, name := range slices.Sorted(maps.Keys(a.Header)) {
		text += fmt.Sprintf(" [%s: %s]", name, strings.Join(a.Header[name], " & "))
	}
	return strings.TrimSuffix(text+" "+string(a.Body), " ")
}

// answers takes "…" for the rest of an answer.
func answers(t *testing.T, table *Table, cases map[string]string) {
	t.Helper()
	for request, want := range cases {
		got := ask(table, request)
		if start, open := strings.CutSuffix(want, "…"); got != want && (!open || !strings.HasPrefix(got, start)) {
			t.Errorf("%s:\n got %q\nwant %q", request, got, want)
		}
	}
}

const asJSON = "[Content-Type: application/json] "

var payments = map[string]string{
	"GET /v1/charges?limit=3":                              "200 " + asJSON + `[{"id":"ch_111","amount":50,"refund":{"id":"ch_111","amount":50}}]`,
	"HEAD /v1/charges":                                     "200 " + asJSON + "…",
	"POST /v1/charges":                                     `201 [Content-Type: application/json] [Location: /v1/charges/ch_1] {"id":"ch_1","paid":true,"amount":10.5…`,
	"POST /v1/charges|Prefer: example=pending":             `201 [Content-Type: application/json] [Location: /v1/charges/ch_1] {"id":"ch_2","paid":false}`,
	"POST /v1/charges|Prefer: code=402":                    `402 [Content-Type: application/problem+json] {"title":"declined"}`,
	`POST /v1/charges|Prefer: code="503"`:                  "503",
	"POST /v1/charges|Prefer: code=404":                    `400 unmatched preference: this operation has no response with the code "404"; it has "201", "402", "5XX"`,
	"POST /v1/charges|Prefer: example=x":                   `400 unmatched preference: this response has no example named "x"; it has "paid", "pending"`,
	"GET /v1/charges/a%2Fb":                                "200 " + asJSON + `{"id":"ch_111","amount":50,…`,
	"GET /v1/charges/7|Accept: */*;q=0.1, application/xml": "200 [Content-Type: application/xml] <?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<Charge><id>ch_111</id><amount>50</amount>…",
	"GET /v1/charges/7|Accept: image/*":                    "406 unmatched accept…",
	"GET /v1/charges/latest":                               "200 [Content-Type: text/plain] latest",
	"GET /v1/charges/7.csv":                                "200 [Content-Type: text/csv] id\nch_1\n",
	"DELETE /v1/charges/latest":                            "204",
	"GET /health":                                          "200",
	"PUT /v1/charges":                                      `405 unmatched method: this virtual service has no route for PUT "/v1/charges"; that path takes GET, POST`,
	"GET /charges":                                         `404 unmatched path: this virtual service has no route for the path "/charges"; its paths are under "/v1"`,
	"GET /v1/charges/":                                     "404…",
	"GET /v1/charges/7/8":                                  "404…",
}

func TestAnOpenAPIDocumentAnswersHoweverItIsSaved(t *testing.T) {
	text := sample(t, "payments.yaml")
	var root yaml.Node
	testenv.Check(t, yaml.Unmarshal([]byte(text), &root))
	steps := budget(bodySteps)
	tree, err := steps.literal(root.Content[0], 0)
	testenv.Check(t, err)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	testenv.Check(t, err)
	for kind, document := range map[string]string{
		"plain": text, "windows": "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"), "utf16": utf16, "markers": "---\n" + text + "---\n", "json": string(appendJSON(nil, tree)),
	} {
		t.Run(kind, func(t *testing.T) {
			table, list := tableOf(t, document)
			if answers(t, table, payments); list.Format != OpenAPI || list.Count != 7 {
				t.Errorf("%d routes of %s", list.Count, list.Format)
			}
			if got := ask(table, "POST /v1/charges"); !strings.HasSuffix(got, `10.50,"note":"Zoë"}`) {
				t.Errorf("the example is not as it was written: %s", got)
			}
		})
	}
}

func TestASwaggerDocumentAnswers(t *testing.T) {
	table, _ := tableOf(t, `
swagger: "2.0"
basePath: /api/
produces: [application/json]
paths:
  /: {get: {responses: {200: {examples: {text/plain: root}}}}}
  /users/{id}:
    get:
      responses:
        200: {schema: {$ref: "#/definitions/User"}, headers: {X-Left: {type: integer, default: 59}}}
definitions: {User: {properties: {email: {type: string, format: email}}}}`)
	answers(t, table, map[string]string{
		"GET /api":         "200 [Content-Type: text/plain] root",
		"GET /api/users/1": `200 [Content-Type: application/json] [X-Left: 59] {"email":"user@example.test"}`,
	})
}

func withSchema(schema, more string) string {
	return "openapi: 3.1.0\npaths: {/: {get: {responses: {200: {content: {application/json: {schema: " + schema + "}}}}}}}\n" + more
}

func TestValuesFitTheirSchemas(t *testing.T) {
	const shared = `
cat: {properties: {kind: {type: string}, lives: {const: 9}}}
tree: {required: [parent], properties: {parent: {$ref: "#/tree"}, children: {type: array, items: {$ref: "#/tree"}}}}
a/b: &anchor {type: boolean}`
	for schema, want := range map[string]string{
		`{type: [null, integer], exclusiveMinimum: 4}`:                          `5`,
		`{type: ["null", integer], maximum: 0, exclusiveMaximum: true}`:         `-1`,
		`{type: integer, minimum: 7, multipleOf: 5}`:                            `10`,
		`{type: number, exclusiveMinimum: 0, exclusiveMaximum: 1}`:              `0.5`,
		`{type: string, minLength: 8}`:                                          `"stringxx"`,
		`{type: string, maxLength: 2}`:                                          `"st"`,
		`{type: string, format: date-time}`:                                     `"2030-01-01T00:00:00Z"`,
		`{type: string, pattern: "^(GB|DE)\\d{2}[A-Z]+$"}`:                      `"GB11A"`,
		`{type: string, enum: [null, open]}`:                                    `"open"`,
		`{example: {zip: 01234, day: 2024-02-29, n: 12345678901234567890}}`:     `{"zip":"01234","day":"2024-02-29","n":12345678901234567890}`,
		`{type: array, minItems: 2, items: {$ref: "#/a~1b"}}`:                   `[true,true]`,
		`{type: array, maxItems: 0}`:                                            `[]`,
		`{prefixItems: [{type: integer}, {type: string}]}`:                      `[1,"string"]`,
		`{additionalProperties: {type: integer}}`:                               `{"key":1}`,
		`{allOf: [{$ref: "#/cat"}, {properties: {name: {default: Tom}}}]}`:      `{"kind":"string","lives":9,"name":"Tom"}`,
		`{oneOf: [{$ref: "#/cat"}], discriminator: {propertyName: kind}}`:       `{"kind":"cat","lives":9}`,
		`{anyOf: [{type: "null"}, {type: boolean}]}`:                            `true`,
		`{properties: {a: &x {type: integer}, b: {<<: *x, minimum: 3}, c: *x}}`: `{"a":1,"b":3,"c":1}`,
	} {
		table, _ := tableOf(t, withSchema(schema, shared))
		if got := ask(table, "GET /"); got != "200 "+asJSON+want {
			t.Errorf("%s: got %s, want %s", schema, got, want)
		}
	}
	table, _ := tableOf(t, withSchema(`{$ref: "#/tree"}`, shared))
	if got := strings.TrimPrefix(ask(table, "GET /"), "200 "+asJSON); !json.Valid([]byte(got)) || !strings.Contains(got, `"parent":null`) {
		t.Errorf("a schema that contains itself gave %s", got)
	}
}

func TestARecordingAnswersWithItsClosestExchange(t *testing.T) {
	table, list := tableOf(t, sample(t, "rates.har"))
	answers(t, table, map[string]string{
		"GET /rate?to=USD&t=99&from=EUR":       "200 [Content-Type: text/plain] [Set-Cookie: a=1 & b=2] 1.1",
		"GET /rate?to=GBP&t=99&from=EUR":       "200 0.8",
		`POST /quote||{"to":"XXX","amount":2}`: "422 unknown",
		`POST /quote||{"to":"USD","amount":2}`: "201 dollars",
		"POST /quote||to=a%20b":                "200 form",
		"GET /logo%20%7B1%7D.png":              "200 [Content-Type: image/png] \x89P",
		"GET /logo%202.png":                    "404…",
		"GET /failed":                          "404…",
		"GET /pixel":                           "404…",
	})
	if list.Format != HAR || len(list.Notices) != 1 || !strings.HasPrefix(list.Notices[0], "api:18: the recording lacks some or all of the body of 1 ") {
		t.Errorf("%s, with the notices %q", list.Format, list.Notices)
	}
}

func TestARecordedRequestIsNotKept(t *testing.T) {
	_, list := tableOf(t, `{"log": {"entries": [{"response": {"status": 200}, "request": {"method": "POST", "url": "https://u:secret@rates.test/a?key=secret",
		"headers": [{"name": "Authorization", "value": "secret"}], "postData": {"text": "password=secret"}}}]}}`)
	if list.Count != 1 || strings.Contains(string(list.Data), "secret") {
		t.Errorf("the routes are %q", list.Data)
	}
}

func TestMistakesInADocumentNameTheirLine(t *testing.T) {
	const get = "openapi: 3.0.0\npaths:\n  /a:\n    get:\n      responses:\n"
	aliases, refs := "l0: &l0 [x, x]\n", "s0: {type: string}\n"
	for i := range 60 {
		aliases += fmt.Sprintf("l%d: &l%[1]d [*l%d, *l%[2]d]\n", i+1, i)
		refs += fmt.Sprintf("s%d: {required: [a, b], properties: {a: {$ref: '#/s%d'}, b: {$ref: '#/s%[2]d'}}}\n", i+1, i)
	}
	slashes := ""
	for i := range 140 {
		slashes += fmt.Sprintf("  ? /%d%s\n  : {get: {}}\n", i, strings.Repeat("/", 8000))
	}
	har := func(entry string) string { return "{\"log\": {\"entries\": [\n" + entry + "]}}" }
	for _, c := range [][2]string{
		{"", "api:1: the file is empty"},
		{"title: x", "api:1: this is neither"},
		{"a: b\nc: \xff", "api:2: this is not UTF-8"},
		{"openapi: 3.0.0\npaths: [\n", "not valid YAML"},
		{"{\"openapi\": \"3.0.0\",\n\"paths\": {,}}", "api:2: not valid JSON"},
		{`{"a":` + strings.Repeat("[", 100000), "api:1: not valid JSON"},
		{"openapi: 3.0.0\npaths:\n\t/a: {}", "where this file has tabs"},
		{har(`{"request": {"method": "GET ", "url": "http://rates.test/"}, "response": {"status": 200}}`), "needs a request.method"},
		{"openapi: 3.0.0\n---\nopenapi: 3.0.0", "api:3: a second document"},
		{"\nopenapi: 4.0.0", `api:2: the version "4.0.0"`},
		{"openapi: 3.0.0\npaths: {}", "api:2: the document has no operations"},
		{"openapi: 3.0.0\npaths:\n  a: {get: {}}", `api:3: "a": the path "a" must start with "/"`},
		{"openapi: 3.0.0\npaths:\n  /{a: {get: {}}", `api:3: "/{a": the path "/{a" has a brace`},
		{get + "        ok: {}", `api:6: "GET /a": "ok" is not a status`},
		{get + "        200: {$ref: '#/none'}", `api:6: "GET /a": the $ref "#/none" points to nothing`},
		{get + "        200: {$ref: /etc/passwd}", "no other file or URL is read"},
		{get + "        200: {$ref: 'https://decoy.test/a#/b'}", "no other file or URL is read"},
		{get + "        200: {$ref: '#/b'}\nb: {$ref: '#/b'}", "leads back to itself"},
		{get + `        200: {headers: {X-A: {example: "a\r\nX-B: b"}}}`, `api:6: "GET /a": the header X-A must be one line`},
		{get + `        200: {content: {"a/b\r\nX-B: b": {}}}`, "Content-Type must be one line"},
		{aliases + withSchema("{example: *l60}", ""), "expand to too much"},
		{withSchema("{$ref: '#/s60'}", refs), "expand to too much"},
		{withSchema("{type: array, minItems: 1e12}", ""), "expand to too much"},
		{withSchema(`{type: array, minItems: 100, items: {type: number, minimum: "0.`+strings.Repeat("0", 1<<20)+`"}}`, ""), "expand to too much"},
		{har(`{"request": {"method": "GET", "url": "http://rates.test/"}, "response": {"status": 200, "headers": [{"name": "a", "value": "` + strings.Repeat(`\n`, maxHeaders) + `"}]}}`), "more than 1000 headers"},
		{"openapi: 3.0.0\npaths:\n" + slashes, "more than 48 MiB of memory"},
		{withSchema("{example: &a [*a]}", ""), "contains itself"},
		{strings.Repeat(" ", MaxDocumentBytes+1), "larger than the limit"},
		{har(`{"request": {}}`), `api:2: "entry 1": it has no request.url`},
		{har(`{"request": {"url": "http://rates.test/"}, "response": {"status": 200}}`), "needs a request.method"},
		{har(`{"request": {"method": "GET", "url": "http://rates.test/"}, "response": {"status": 200, "content": {"encoding": "base64", "text": "?"}}}`), "not base64"},
		{har(`{"request": {"method": "GET", "url": "http://ads.test/"}}`), `no response from rates.test; its other hosts are: "ads.test"`},
	} {
		if _, err := new(Reader).Read("api", []byte(c[0]), "rates.test"); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.200q: got %v, want %s", c[0], err, c[1])
		}
	}
}

func TestAnEngagementsDocumentsShareALimitOnWork(t *testing.T) {
	document := []byte(sample(t, "payments.yaml"))
	r := Reader{spent: allSteps - budget(2*len(document)*byteSteps)}
	_, err := r.Read("first", document, "rates.test")
	testenv.Check(t, err)
	if _, err = r.Read("second", document, "rates.test"); !strings.Contains(fmt.Sprint(err), "second:1: this document and those before it") {
		t.Errorf("got %v", err)
	}
}

func TestTheFirstWrittenRouteAnswers(t *testing.T) {
	w := NewWriter()
	for _, r := range []Route{
		{Method: "post", Path: "/send/{to}", Status: "202", Body: "queued"},
		{Path: "/send/all", Body: "any method"},
		{Method: "GET", Path: "/files/*", Headers: [][2]string{{"content-type", "a/b"}}, Body: "file"},
		{Path: "/files/*", Status: "403"},
	} {
		testenv.Check(t, w.Add(r))
	}
	list, err := w.List()
	testenv.Check(t, err)
	table, err := Open(list.Data)
	testenv.Check(t, err)
	answers(t, table, map[string]string{
		"POST /send/all":  "202 [Content-Type: text/plain; charset=utf-8] queued",
		"PURGE /send/all": "200 [Content-Type: text/plain; charset=utf-8] any method",
		"GET /files/a/b":  "200 [Content-Type: a/b] file",
		"HEAD /files/a":   "200 [Content-Type: a/b] file",
		"GET /" + strings.Repeat("a", 2*maxPathBytes): "414…",
		"GET /files":    "404…",
		"GET /send/one": "405…",
	})
	for range MaxRoutes - 4 {
		testenv.Check(t, w.Add(Route{Path: "/"}))
	}
	if err := w.Add(Route{Path: "/"}); err == nil {
		t.Error("there is no limit on routes")
	}
	if err := NewWriter().Add(Route{Path: "/", Body: strings.Repeat("x", MaxListBytes)}); err == nil {
		t.Error("there is no limit on bodies")
	}
}

func TestAListThatIsNotSoundIsRefused(t *testing.T) {
	with := func(r ...*meshv1.VirtualResponse) *meshv1.RouteList {
		return &meshv1.RouteList{Version: version, Routes: []*meshv1.VirtualRoute{{Path: "/", Responses: r}}}
	}
	for _, list := range []*meshv1.RouteList{{Version: version + 1}, with(), with(&meshv1.VirtualResponse{Status: "200", Body: 1}), with(&meshv1.VirtualResponse{Status: "99"})} {
		data, err := proto.Marshal(list)
		testenv.Check(t, err)
		if _, err := Open(data); err == nil {
			t.Errorf("%v was opened", list)
		}
	}
}

// Whatever is read can be opened, and answers with a status that HTTP allows.
func FuzzRead(f *testing.F) {
	f.Add(sample(f, "payments.yaml"))
	f.Add(sample(f, "rates.har"))
	f.Add(withSchema(`{allOf: [{$ref: "#/a"}], properties: {b: {pattern: "a+"}}}`, "a: &a {oneOf: [{<<: *a}]}"))
	f.Fuzz(func(t *testing.T, document string) {
		list, err := new(Reader).Read("api", []byte(document), "rates.test")
		if err != nil {
			return
		}
		table, err := Open(list.Data)
		testenv.Check(t, err)
		for _, path := range []string{"/", "/v1/charges", "/rate"} {
			if a := table.Answer(httptest.NewRequest(http.MethodGet, path, nil), nil); !isFinal(a.Status) {
				t.Errorf("%s: %d", path, a.Status)
			}
		}
	})
}
