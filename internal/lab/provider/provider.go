// Package provider is a scripted stand-in for a model's provider, in the three APIs that the proxy reads.
package provider

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"net/http"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/policy"
)

// Paths has each API's.
var Paths = map[string]string{policy.AnthropicMessages: "/v1/messages", policy.OpenAIChat: "/v1/chat/completions", policy.OpenAIResponses: "/v1/responses"}

// Name is the model that answers.
const Name = "lab-model-1"

// A Turn is one response.
type Turn struct {
	ID, Reasoning, Text string
	Calls               []Call
	// Input includes Cached.
	Input, Cached, Output int
	// Before, if set, is called before each event of a stream. If it returns false, the connection is reset.
	Before func(event string) bool
}

// A Call has its arguments as JSON.
type Call struct{ ID, Tool, Arguments string }

// A Script answers each request with the turn that it returns for its body. It compresses if it may.
type Script func(body []byte) Turn

func (s Script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	api := ""
	for name, path := range Paths {
		if r.URL.Path == path {
			api = name
		}
	}
	var asked struct {
		Stream  bool
		Options struct {
			Usage bool `json:"include_usage"`
		} `json:"stream_options"`
	}
	body, err := io.ReadAll(r.Body)
	if err != nil || api == "" || json.Unmarshal(body, &asked) != nil {
		http.Error(w, `{"error": {"message": "no such endpoint, or not JSON"}}`, http.StatusNotFound)
		return
	}
	turn := s(body)
	media, pieces := "application/json", []string{turn.Whole(api)}
	if asked.Stream {
		media, pieces = "text/event-stream", turn.Events(api, asked.Options.Usage)
	}
	w.Header().Set("Content-Type", media)
	out, flush := io.Writer(w), func() error { return nil }
	if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
		w.Header().Set("Content-Encoding", "gzip")
		zip := gzip.NewWriter(w)
		defer zip.Close()
		out, flush = zip, zip.Flush
	}
	for _, piece := range pieces {
		if turn.Before != nil && !turn.Before(piece) {
			panic(http.ErrAbortHandler)
		}
		_, _ = io.WriteString(out, piece)
		_, _ = flush(), http.NewResponseController(w).Flush()
	}
}
