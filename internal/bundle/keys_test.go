package bundle_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/bundle/bundletest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func handOver(t *testing.T, from, to bundle.Key) bundle.Handover {
	t.Helper()
	h, err := from.HandOver(to.Public)
	testenv.Check(t, err)
	return h
}

func TestTrustPassesOnlyAlongSignedHandovers(t *testing.T) {
	first, second, last, stranger := bundletest.NewKey(t), bundletest.NewKey(t), bundletest.NewKey(t), bundletest.NewKey(t)
	chain := []bundle.Handover{handOver(t, first, second), handOver(t, second, last)}
	forged, turned := handOver(t, stranger, last), chain[0]
	forged.From, turned.To = first.Public, last.Public
	for name, c := range map[string]struct {
		handovers []bundle.Handover
		trusted   string
		good      bool
	}{
		"the first key":                 {chain, first.Public, true},
		"the second":                    {chain, second.Public, true},
		"its own":                       {chain, last.Public, true},
		"one of several":                {chain, stranger.Public + "\n" + first.Public, true},
		"a stranger's":                  {chain, stranger.Public, false},
		"a blank":                       {chain, " ", false},
		"no hand-over":                  {nil, first.Public, false},
		"a missing link":                {chain[:1], first.Public, false},
		"one that another key signed":   {[]bundle.Handover{forged}, first.Public, false},
		"one that was for another key":  {[]bundle.Handover{turned}, first.Public, false},
		"one in the other direction":    {[]bundle.Handover{handOver(t, last, first)}, first.Public, false},
		"one that leads somewhere else": {append(slices.Clone(chain[1:]), handOver(t, first, stranger)), first.Public, false},
		"too many":                      {slices.Repeat(chain, bundle.MaxHandovers), first.Public, false},
	} {
		last.Handovers = c.handovers
		_, err := verify(bytes.NewReader(bundletest.MakeOf(t, "acme/shop", last, events{{}}, nil)), c.trusted)
		if _, fault := errors.AsType[*bundle.Fault](err); (err == nil) != c.good || fault == c.good {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestNoByteOfAHandoverCanBeChanged(t *testing.T) {
	old, key := bundletest.NewKey(t), bundletest.NewKey(t)
	key.Handovers = []bundle.Handover{handOver(t, old, key)}
	file := bundletest.MakeOf(t, "acme/shop", key, nil, nil)
	for i := range bytes.Index(file, []byte("\nexported ")) {
		changed := slices.Clone(file)
		changed[i] ^= 3
		if _, err := verify(bytes.NewReader(changed), key.Public); err == nil {
			t.Errorf("byte %d can", i)
		}
	}
}
