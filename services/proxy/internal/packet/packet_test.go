package packet

import (
	"bytes"
	"errors"
	"net/netip"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func datagram(dst string, size int) IP {
	addr := netip.MustParseAddr(dst)
	return IP{Src: addr, Dst: addr.Next(), Protocol: UDP, Payload: make([]byte, 8)}.ReplyUDP(bytes.Repeat([]byte("0123456"), size)[:size])
}

func TestFragmentsJoinInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sent := datagram(rapid.SampledFrom([]string{"198.51.100.1", "2001:db8::1"}).Draw(t, "dst"), rapid.IntRange(1500, 65000).Draw(t, "size"))
		pieces := rapid.Permutation(sent.Fragments()).Draw(t, "order")
		var r Reassembler
		for i, piece := range pieces {
			parsed, err := Parse(piece.Encode())
			if err != nil {
				t.Fatal(err)
			}
			whole, done, err := r.Add(parsed, time.Now())
			if err != nil || done != (i == len(pieces)-1) || (done && (!bytes.Equal(whole.Payload, sent.Payload) || !whole.ChecksumOK())) {
				t.Fatalf("piece %d of %d: done %v, %v", i, len(pieces), done, err)
			}
		}
	})
}

func TestOverlappingFragmentsAreRefusedAndPartsAreBounded(t *testing.T) {
	pieces := datagram("198.51.100.1", 4000).Fragments()
	var r Reassembler
	_, _, _ = r.Add(pieces[0], time.Now())
	pieces[1].fragment.offset = 8 // It would rewrite what follows the ports.
	if _, _, err := r.Add(pieces[1], time.Now()); !errors.Is(err, ErrMalformed) {
		t.Errorf("got %v", err)
	}
	for id := range uint32(1000) {
		pieces[0].fragment.id = id
		_, _, _ = r.Add(pieces[0], time.Now())
	}
	if len(r.partial) != maxPartial {
		t.Errorf("it holds %d packets", len(r.partial))
	}
}

// A panic here would take every VM's network with it.
func FuzzAnyFrameIsSafeToReadAndAnswer(f *testing.F) {
	for _, dst := range []string{"198.51.100.1", "2001:db8::1"} {
		p := datagram(dst, 40)
		f.Add(datagram(dst, 2000).Fragments()[0].Encode(), datagram(dst, 2000).Fragments()[1].Encode())
		for _, p.Protocol = range []uint8{UDP, TCP, ICMPv4, ICMPv6, 0, 43} {
			f.Add(p.Encode(), []byte{})
		}
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		var r Reassembler
		for _, raw := range [][]byte{first, second} {
			AnswerARP(raw)
			p, err := Parse(raw)
			whole := !p.IsFragment()
			if err == nil && !whole {
				p, whole, err = r.Add(p, time.Now())
			}
			if err != nil || !whole || p.CheckTransport() != nil {
				continue
			}
			p.Ports()
			p.ChecksumOK()
			if p.IsLinkChatter() {
				p.AdvertiseGateway()
			}
			replies := []IP{p.Header().ReplyError(ICMPError{FromTarget: true})}
			switch {
			case p.Protocol == TCP:
				replies = append(replies, p.Header().Reset(), p.Header().BareSYN())
			case p.Protocol == UDP:
				replies = append(replies, p.Header().ReplyUDP(nil))
				p.Segments(3)
			case p.IsQuery():
				replies = append(replies, p.Header().ReplyICMP(p.WithIdentifier(1)))
			}
			for _, reply := range replies {
				if again, err := Parse(reply.Encode()); err != nil || !again.ChecksumOK() {
					t.Fatalf("our own reply is bad: %+v, %v", reply, err)
				}
			}
		}
	})
}
