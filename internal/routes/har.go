package routes

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const maxHeaders = 1000

var (
	// A recording has URLs that net/url refuses.
	urlParts = regexp.MustCompile(`(?is)^https?://(?:[^/?#]*@)?([^/?#:]*)[^/?#]*([^?#]*)\??([^#]*)`)
	charset  = regexp.MustCompile(`(?i)(;\s*charset=)[^;]*`)
	// staleHeaders were true of the recorded message, and are not of its replay.
	staleHeaders = []string{"alt-svc", "content-digest", "content-encoding", "content-md5", "date", "digest", "repr-digest"}
)

func readHAR(d *document, host scope.Name) *builder {
	b, log := newBuilder(HAR), d.get(d.root, "log")
	others, partial := map[string]bool{}, []*yaml.Node(nil)
	for i, entry := range d.items(log, "entries") {
		request, response := d.get(entry, "request"), d.get(entry, "response")
		if d.Full() {
			break
		}
		if d.text(request, "url") == "" {
			d.fail(entry, fmt.Sprintf("entry %d", i+1), errors.New("it has no request.url"))
		}
		parts := urlParts.FindStringSubmatch(d.text(request, "url"))
		if parts == nil {
			continue
		}
		if name, _ := scope.ParseName(parts[1]); name != host {
			others[fmt.Sprintf("%.80q", parts[1])] = true
			continue
		}
		// What failed, or what Firebreak's own proxy refused, has no response from the service.
		status, err := strconv.Atoi(strings.TrimSuffix(cmp.Or(d.text(response, "status"), "0"), ".0"))
		if verdict := d.text(d.get(entry, "_firebreak"), "verdict"); err == nil && (!isFinal(status) || (verdict != "" && verdict != "allow")) {
			continue
		}
		route := &meshv1.VirtualRoute{Method: strings.ToUpper(d.text(request, "method")), Path: cmp.Or(parts[2], "/"), Query: queryTraits(parts[3])}
		if err != nil || !httpguts.ValidHeaderFieldName(route.GetMethod()) {
			err = errors.New("it needs a request.method such as GET, and a number as its response.status")
		} else if err = d.readExchange(b, route, entry); err == nil {
			route.Responses[0].Status = strconv.Itoa(status)
			err = b.add(route)
		}
		if err != nil {
			d.fail(entry, fmt.Sprintf("entry %d", i+1), err)
			continue
		}
		content := d.get(response, "content")
		size, _ := strconv.Atoi(d.text(content, "size"))
		missing := size > 0 && route.GetResponses()[0].GetBody() == 0 && status != http.StatusNotModified && route.GetMethod() != http.MethodHead
		if missing || d.text(content, "_truncated") == "true" {
			partial = append(partial, entry)
		}
	}
	if len(b.list.GetRoutes()) == 0 && d.Err() == nil {
		names := slices.Sorted(maps.Keys(others))
		d.Add(log.Line, "the recording has no response from %s; its other hosts are: %s", host, cmp.Or(strings.Join(names[:min(len(names), 10)], ", "), "none"))
	}
	if partial != nil {
		d.notices = append(d.notices, fmt.Sprintf("%s:%d: the recording lacks some or all of the body of %d of the responses from %s, which are replayed as they are",
			d.Filename, partial[0].Line, len(partial), host))
	}
	return b
}

// readExchange gives a route the traits of an entry's request body, and its response.
func (d *document) readExchange(b *builder, route *meshv1.VirtualRoute, entry *yaml.Node) error {
	if _, err := parsePattern(route.GetPath(), HAR); err != nil {
		return err
	}
	posted, response := d.get(d.get(entry, "request"), "postData"), d.get(entry, "response")
	sent, err := d.content(posted)
	if err != nil {
		return err
	}
	if len(sent) == 0 {
		form := url.Values{}
		for _, param := range d.items(posted, "params") {
			form.Add(d.text(param, "name"), d.text(param, "value"))
		}
		sent = []byte(form.Encode())
	}
	route.Body = bodyTraits(sent)

	content := d.get(response, "content")
	body, err := d.content(content)
	if err != nil {
		return err
	}
	recorded, values := http.Header{}, 0
	for _, h := range d.items(response, "headers") {
		// Some browsers join the values of a repeated header with line breaks.
		for value := range strings.SplitSeq(d.text(h, "value"), "\n") {
			if values++; values > maxHeaders {
				return errorAt(h, "its response has more than %d headers", maxHeaders)
			}
			recorded.Add(d.text(h, "name"), strings.TrimSpace(value))
		}
	}
	for name := range strings.SplitSeq(strings.Join(recorded.Values("Connection"), ","), ",") {
		recorded.Del(strings.TrimSpace(name))
	}
	if mediaType := d.text(content, "mimeType"); recorded.Get("Content-Type") == "" && strings.Contains(mediaType, "/") && len(body) > 0 {
		recorded.Set("Content-Type", mediaType)
	}
	// A browser has turned text into UTF-8. Firebreak's own export has not.
	if mediaType := recorded.Get("Content-Type"); d.text(content, "encoding") == "" && d.get(entry, "_firebreak") == nil && !strings.Contains(strings.ToLower(mediaType), "utf-8") && mediaType != "" {
		recorded.Set("Content-Type", charset.ReplaceAllString(mediaType, "${1}utf-8"))
	}
	answer := &meshv1.VirtualResponse{Body: b.body(body)}
	for _, name := range slices.Sorted(maps.Keys(recorded)) {
		// A few tools leave a body as it came.
		stillCompressed := name == "Content-Encoding" && recorded.Get(name) == "gzip" && bytes.HasPrefix(body, []byte("\x1f\x8b\x08"))
		for _, value := range recorded[name] {
			// This also leaves out HTTP/2's pseudo-headers, and those of the connection.
			if line, err := header(name, value); err == nil && (stillCompressed || !slices.Contains(staleHeaders, strings.ToLower(name))) {
				answer.Headers = append(answer.Headers, line)
			}
		}
	}
	route.Responses = append(route.Responses, answer)
	return nil
}

// content returns the bytes of a request's or a response's body.
func (d *document) content(node *yaml.Node) ([]byte, error) {
	text := d.text(node, "text")
	switch coding := cmp.Or(d.get(node, "encoding"), d.get(node, "_encoding"), &yaml.Node{}); strings.ToLower(coding.Value) {
	case "", "utf8", "utf-8":
		return []byte(text), nil
	case "base64":
		data, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(text, "=\r\n"))
		if err != nil {
			return nil, errorAt(coding, "its text is not base64: %w", err)
		}
		return data, nil
	default:
		return nil, errorAt(coding, "the encoding %.40q is not base64", coding.Value)
	}
}
