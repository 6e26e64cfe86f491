package cli

import (
	"strings"
	"testing"
)

func TestARunRenamesItsFileAndNothingElse(t *testing.T) {
	for _, text := range []string{
		"# shop\nauthorized_by: shop\nreplicas: [{name: shop}]\nname: '<shop>' # shop\n",
		`{"scope": {"include": ["shop.test"]}, "name": "<shop>"}`,
		"\ufeffname: &shop >-\r\n  <shop>\r\n",
	} {
		with := func(name string) string { return strings.ReplaceAll(text, "<shop>", name) }
		if got, err := renamed(with("shop"), "shop", "shop-1"); err != nil || got != with("shop-1") {
			t.Errorf("got %q, %v", got, err)
		}
	}
	if got, err := renamed("name: shop\n", "shop", "a\nallow_emulation: true"); err == nil {
		t.Errorf("got %q", got)
	}
}
