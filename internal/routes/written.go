package routes

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// A Route is one that a person has written.
type Route struct {
	// Method is empty, or "*", for any.
	Method, Path string
	// Status is 200 if it is empty.
	Status  string
	Headers [][2]string
	Body    string
	// JSON takes the place of Body.
	JSON *yaml.Node
}

// A Writer collects written routes. Of those that match a request, the first answers.
type Writer struct {
	builder *builder
	budget  budget
}

// NewWriter returns one with no routes.
func NewWriter() *Writer { return &Writer{builder: newBuilder(Written), budget: bodySteps} }

// Add appends a route.
func (w *Writer) Add(r Route) error {
	method := strings.ToUpper(strings.TrimPrefix(r.Method, "*"))
	if method != "" && (!httpguts.ValidHeaderFieldName(method) || strings.Contains(method, "|")) {
		return fmt.Errorf("%.80q is not one method", r.Method)
	}
	if strings.ContainsAny(r.Path, "?#") {
		return errors.New("a path takes no query; a route answers whatever the query is")
	}
	if _, err := parsePattern(r.Path, Written); err != nil {
		return err
	}
	status, err := strconv.Atoi(cmp.Or(r.Status, "200"))
	if err != nil || !isFinal(status) {
		return fmt.Errorf("the status %.80q is not a number from 200 to 599", r.Status)
	}
	body, contentType := []byte(r.Body), "text/plain; charset=utf-8"
	if r.JSON != nil {
		value, err := w.budget.literal(r.JSON, 0)
		if err != nil {
			return fmt.Errorf("json: %w", err)
		}
		body, contentType = appendJSON(nil, value), "application/json"
	}
	if len(body) > 0 && (status == http.StatusNoContent || status == http.StatusNotModified) {
		return fmt.Errorf("a response with the status %d has no body", status)
	}
	response := &meshv1.VirtualResponse{Status: strconv.Itoa(status), Body: w.builder.body(body)}
	for _, pair := range r.Headers {
		line, err := header(pair[0], pair[1])
		if err != nil {
			return err
		}
		response.Headers = append(response.Headers, line)
	}
	if len(body) > 0 && !slices.ContainsFunc(response.GetHeaders(), func(line string) bool { return strings.HasPrefix(line, "Content-Type:") }) {
		response.Headers = append(response.Headers, "Content-Type: "+contentType)
	}
	return w.builder.add(&meshv1.VirtualRoute{Method: method, Path: r.Path, Responses: []*meshv1.VirtualResponse{response}})
}

// List returns what has been added.
func (w *Writer) List() (*List, error) { return w.builder.finish() }
