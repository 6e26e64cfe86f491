package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// Compiled descriptors have no comments. `make verify` compares those too.
func TestThePageHasTheWholeAPIAndNoMore(t *testing.T) {
	page, err := os.ReadFile(filepath.Join(string(testenv.Prefix()), "docs/reference/api.md"))
	testenv.Check(t, err)
	outline := func(page []byte) string {
		lines := regexp.MustCompile(`(?m)^(#|\|).*$`).FindAllString(string(page), -1)
		for i, line := range lines {
			if meaning := strings.LastIndex(line, " | "); meaning > 0 {
				lines[i] = line[:meaning]
			}
		}
		return strings.Join(lines, "\n")
	}
	if outline(page) != outline(render(protoregistry.GlobalFiles)) {
		t.Error("docs/reference/api.md is out of date; run `make generate`")
	}
	for _, want := range []string{
		"| `StreamCommand` | [StreamCommandRequest](#streamcommandrequest) | stream of [StreamCommandResponse](#streamcommandresponse) | admin, operator, auditor, agent | StreamCommand sends",
		"| admin; audited |", "| `page_size` | uint32 | `lte: 1000` |", "| map of string to string |", "| `ROLE_AGENT` | Drives",
	} {
		if !strings.Contains(string(page), want) {
			t.Errorf("it lacks %q", want)
		}
	}
}
