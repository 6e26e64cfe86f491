// Package phrase has the wording that the CLI and the MCP server share. It escapes nothing: that is for package plain.
package phrase

import (
	"regexp"
	"slices"
	"strings"
)

var statusPrefix = regexp.MustCompile(`rpc error: code = \w+ desc = `)

// Error is an error's text, without what gRPC puts before each status in it.
func Error(err error) string { return statusPrefix.ReplaceAllString(err.Error(), "") }

// Pairs joins pairs of label and value, leaving out empty values.
func Pairs(pairs ...string) string {
	var parts []string
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			parts = append(parts, pair[0]+" "+pair[1])
		}
	}
	return strings.Join(parts, ", ")
}
