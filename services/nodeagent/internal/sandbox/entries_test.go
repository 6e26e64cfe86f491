package sandbox

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
)

// The replies are made up, as from an agent that root has replaced.
func TestAListingOnlyGoesForwardAndStaysInItsDirectory(t *testing.T) {
	for _, c := range []struct {
		after, names, next string
		good               bool
	}{
		{"", "a b", "b", true}, {"b", "", "c", true}, {"b", "c", "", true},
		{"", "b a", "", false}, {"b", "b", "", false}, {"b", "", "b", false}, {"", "a c", "b", false}, {"", "a b c", "", false},
		{"", "..", "", false}, {"", "a/../../b", "", false}, {"", "a\x00", "", false}, {"", strings.Repeat("a", 256), "", false},
	} {
		reply := &guestv1.ListResponse{Next: []byte(c.next)}
		for name := range strings.FieldsSeq(c.names) {
			reply.Entries = append(reply.Entries, &guestv1.Entry{Name: []byte(name)})
		}
		if _, err := pageOf(&guestv1.ListRequest{After: []byte(c.after), Limit: 2}, reply, 0); (err == nil) != c.good {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestAListingEnds(t *testing.T) {
	var listed uint64
	for n := range maxListingBytes/minPageBytes + 1 {
		page, err := pageOf(&guestv1.ListRequest{}, &guestv1.ListResponse{Next: fmt.Appendf(nil, "%09d", n)}, listed)
		if (err != nil) != (n == maxListingBytes/minPageBytes) {
			t.Fatalf("empty page %d: %v", n, err)
		}
		token, _ := base64.RawURLEncoding.DecodeString(page.GetNextPageToken())
		listed, _ = binary.Uvarint(token)
	}
}
