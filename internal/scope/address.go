package scope

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

// A Range is an inclusive run of addresses of one family. The zero Range holds none.
type Range struct{ From, To netip.Addr }

// RangeOf returns the addresses in p.
func RangeOf(p netip.Prefix) Range {
	from := p.Masked().Addr()
	last := from.AsSlice()
	for bit := p.Bits(); bit < from.BitLen(); bit++ {
		last[bit/8] |= 0x80 >> (bit % 8)
	}
	to, _ := netip.AddrFromSlice(last)
	return Range{from, to}
}

// Contains reports whether addr is in r.
func (r Range) Contains(addr netip.Addr) bool {
	return r.From.IsValid() && r.From.Compare(addr) <= 0 && addr.Compare(r.To) <= 0
}

// Within reports whether all of r is in p.
func (r Range) Within(p netip.Prefix) bool { return p.Contains(r.From) && p.Contains(r.To) }

// Overlaps reports whether any of r is in p.
func (r Range) Overlaps(p netip.Prefix) bool {
	return p.Contains(r.From) || r.Contains(p.Masked().Addr())
}

// commonPrefix returns the narrowest prefix that holds r.
func (r Range) commonPrefix() netip.Prefix {
	for bits := r.From.BitLen(); ; bits-- {
		if p, _ := r.From.Prefix(bits); p.Contains(r.To) {
			return p
		}
	}
}

func (r Range) String() string {
	if r.From == r.To {
		return r.From.String()
	}
	if p := r.commonPrefix(); RangeOf(p) == r {
		return p.String()
	}
	return r.From.String() + "-" + r.To.String()
}

// Tunnels are the IPv6 ranges whose addresses stand for an IPv4 address that some gateway would
// deliver to. They are refused, in rules and in traffic.
var Tunnels = []Block{
	{netip.MustParsePrefix("64:ff9b::/96"), "NAT64"},
	{netip.MustParsePrefix("64:ff9b:1::/48"), "NAT64"},
	{netip.MustParsePrefix("2002::/16"), "6to4"},
	{netip.MustParsePrefix("2001::/32"), "Teredo"},
}

// A Block is a range with a special meaning.
type Block struct {
	Prefix netip.Prefix
	Kind   string
}

// parseAddr reads an address, and gives an IPv4-mapped one as the IPv4 address that it means.
func parseAddr(text string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(text)
	return addr.Unmap(), err == nil && addr.Zone() == ""
}

// parseRange reads an address, a CIDR, "FIRST-LAST" or "198.51.100.10-20". It returns the zero
// Range and no error for text that does not start as an address.
func parseRange(text string) (Range, error) {
	head, tail := text, ""
	if i := strings.IndexAny(text, "/-"); i >= 0 {
		head, tail = text[:i], text[i:]
	}
	from, ok := parseAddr(head)
	switch {
	case !ok:
		return Range{}, nil
	case tail == "":
		return Range{from, from}, nil
	case tail[0] == '/':
		return parsePrefix(text)
	}
	last := tail[1:]
	if from.Is4() && !strings.Contains(last, ".") {
		last = head[:strings.LastIndexByte(head, '.')+1] + last
	}
	to, ok := parseAddr(last)
	switch {
	case !ok && strings.ContainsFunc(tail, func(c rune) bool { return c > '9' }) && !strings.Contains(text, ":"):
		return Range{}, nil // A name such as 198.51.100.1-static.shop.test.
	case !ok || from.Is4() != to.Is4():
		return Range{}, errors.New("a range ends with an address of the same family, as in 198.51.100.10-198.51.100.20")
	case to.Less(from):
		return Range{}, errors.New("the range ends before it starts")
	}
	return Range{from, to}, nil
}

func parsePrefix(text string) (Range, error) {
	p, err := netip.ParsePrefix(text)
	if err != nil {
		return Range{}, errors.New("not a valid CIDR range, such as 198.51.100.0/28")
	}
	if p.Masked() != p {
		// Either the one host or its whole network could be meant, and one of them is wider.
		return Range{}, fmt.Errorf("the address is not the start of its range; write %s for the range or %s for the host", p.Masked(), p.Addr())
	}
	if p.Addr().Is4In6() {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return RangeOf(p), nil
}
