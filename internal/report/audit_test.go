package report

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/bundle/bundletest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestAnAuditLogVerifiesAndHasNoReport(t *testing.T) {
	for name, want := range map[string]string{"-audit/acme": "the audit log of acme", "-platform/audit": "the platform's audit log"} {
		key := bundletest.NewKey(t)
		from, err := bundle.Open(bytes.NewReader(bundletest.MakeOf(t, name, key, []*firebreakv1.Event{{Kind: "call"}}, nil)), key.Public)
		testenv.Check(t, err)
		if _, err := Build(from, true); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v", err)
		}
		testenv.Check(t, from.Verify())
	}
}
