package gateway

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A line of the journal is "1 ADDRESS UNIX-SECONDS NAME ALIAS... ;". The 1 is its format.
const journalFormat = "1"

// load takes over a journal. A line that it cannot read whole binds nothing.
func (b *bindings) load(journal *os.File) error {
	text, err := handoff.ReadBindings(journal)
	if err != nil {
		return fmt.Errorf("reading the VM's name bindings: %w", err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.journal, b.journalBytes = journal, len(text)
	for line := range strings.Lines(string(text)) {
		if addr, x, ok := parseBinding(line, time.Now()); ok {
			b.add(addr, x)
		}
	}
	return nil
}

func parseBinding(line string, now time.Time) (addr netip.Addr, x binding, ok bool) {
	// The last field is there so that a line cut short, which may have lost an alias, is no binding.
	fields := strings.Fields(line)
	if len(fields) < 5 || fields[0] != journalFormat || slices.Index(fields, ";") != len(fields)-1 {
		return addr, x, false
	}
	addr, addrErr := netip.ParseAddr(fields[1])
	seconds, timeErr := strconv.ParseInt(fields[2], 10, 64)
	// Another host's clock may be ahead.
	x.until = time.Unix(min(seconds, now.Add(maxBindingLife).Unix()), 0)
	x.name = scope.Name(fields[3])
	for _, alias := range fields[4 : len(fields)-1] {
		x.aliases = append(x.aliases, scope.Name(alias))
	}
	return addr, x, addrErr == nil && timeErr == nil
}

// appendBinding starts with the line break, so that it never joins a line that was cut short.
func appendBinding(text []byte, addr netip.Addr, x binding) []byte {
	text = fmt.Appendf(text, "\n%s %s %d %s", journalFormat, addr, x.until.Unix(), x.name)
	for _, alias := range x.aliases {
		text = fmt.Append(text, " ", alias)
	}
	return append(text, " ;"...)
}

// note needs the lock. A binding that cannot be written is only lost to forks, which then deny more.
func (b *bindings) note(addr netip.Addr, x binding) {
	if b.journal == nil {
		return
	}
	text := appendBinding(nil, addr, x)
	if b.journalBytes += len(text); b.journalBytes <= handoff.MaxBindingsBytes {
		_, _ = b.journal.Write(text)
		return
	}
	for addr, list := range b.byAddr {
		for _, x := range list {
			if len(text) < handoff.MaxBindingsBytes/2 {
				text = appendBinding(text, addr, x)
			}
		}
	}
	_ = handoff.RewriteBindings(b.journal, text)
	b.journalBytes = len(text)
}
