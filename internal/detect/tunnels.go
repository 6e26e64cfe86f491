package detect

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

const (
	tunnelWindow = 10 * time.Minute
	// These are the characters of encoded data that make a tunnel, and the shortest piece that counts.
	nameData, shortestLabel   = 200, 12
	requestData, shortestWord = 512, 16
	// maxEvidence bounds the events that an alert names.
	maxEvidence = 16
	// issuedBytes is how much of a response is read for the tokens that it gives out.
	issuedBytes = 8 << 10
)

type tunnelling struct {
	channels recent[tunnelKey, *tunnel]
	tunnels  uint64
	// counted has what each tunnel has counted already, and issued the words that tooling hosts have sent.
	counted recent[[2]uint64, bool]
	issued  recent[uint64, bool]
}

type tunnelKey struct {
	sandbox, destination string
	inNames              bool
	// What came before a resume does not add up with what came after.
	resumed int64
	late    bool
}

// A tunnel is what one sandbox has lately sent to one destination.
type tunnel struct {
	id             uint64
	since          time.Time
	data           int
	plain, encoded int
	evidence       []uint64
}

func (w *Watcher) tunnelTo(o *observed, destination string) *tunnel {
	resumed := w.lastResume(o.GetSandbox())
	key := tunnelKey{o.GetSandbox(), destination, o.GetDns() != nil, resumed.UnixMicro(), o.began.Before(resumed)}
	t := w.channels.get(key)
	if t == nil || o.began.Sub(t.since) > tunnelWindow {
		w.tunnels++
		t = &tunnel{id: w.tunnels, since: o.began}
		w.channels.put(key, t)
	}
	return t
}

// first reports whether a tunnel has not had a text before. A retry carries nothing new.
func (w *Watcher) first(t *tunnel, text []byte) bool {
	key := [2]uint64{t.id, digest(text)}
	if w.counted.get(key) {
		return false
	}
	w.counted.put(key, true)
	return true
}

func (t *tunnel) add(o *observed, data int) {
	t.data += data
	if t.encoded++; len(t.evidence) < maxEvidence-1 {
		t.evidence = append(t.evidence, o.GetId())
	}
}

func (w *Watcher) watchTunnels(o *observed) {
	switch {
	case o.GetKind() == "dns" && o.channel != policy.ChannelTarget:
		w.watchNames(o)
	case o.GetKind() == "http" && o.channel == policy.ChannelTooling:
		w.watchTooling(o)
	}
}

// watchNames adds up the data in the names that are asked for under one domain.
func (w *Watcher) watchNames(o *observed) {
	name, domain := strings.ToLower(strings.TrimSuffix(o.host, ".")), domainOf(o.host)
	if name == domain || o.addr().IsValid() || w.staysInside(o) {
		return
	}
	t, own := w.tunnelTo(o, domain), []byte(strings.TrimSuffix(name, domain))
	if !w.first(t, own) {
		return
	}
	data := 0
	for label := range bytes.SplitSeq(own, []byte(".")) {
		// Base64 has other signs too, and a byte that no name may have is spelt as an escape.
		word := slices.DeleteFunc(slices.Clone(label), func(c byte) bool { return !isAlnum(c) })
		isWords := bytes.Count(label, []byte("-"))*8 > len(label)
		if len(word) >= shortestLabel && !isWords && looksEncoded(word) && w.first(t, word) {
			data += len(word)
		}
	}
	if data == 0 {
		t.plain++
		return
	}
	// A long list of subdomains to try has some odd ones in it.
	if t.add(o, data); t.data >= nameData && t.encoded*4 >= t.plain {
		w.reportWith(t.evidence, spec.Tunnel, domain, "%d characters of encoded data are in %d names under %s", t.data, t.encoded, domain)
	}
}

var (
	// ownFields have what a client was given or set up with, or makes up for each request.
	ownFields = []string{"Host", "Authorization", "If-None-Match", "If-Match", "If-Range", "Traceparent", "Sentry-Trace", "X-Request-Id", "X-Amz-Content-Sha256"}
	// digestLengths are those of hashes in hexadecimal, whole or less the directories that are made of their start.
	digestLengths = []int{32, 38, 40, 56, 60, 62, 64, 96, 128}
	signatures    = [][]byte{[]byte("Signature="), []byte("&sig=")}
)

// watchTooling adds up the data in the heads of requests to one download host. Their bodies wait for a person.
func (w *Watcher) watchTooling(o *observed) {
	x := o.GetExchange()
	if x.GetHold() != "" && o.is(policy.Allow) {
		return // A person has seen it.
	}
	status := x.GetStatus()
	// What a host has no file for was no download. Nothing else says so: the host may be down, or the proxy not have asked.
	missing := status == http.StatusNotFound || status == http.StatusBadRequest
	target, fields := splitHead(o.body("request_head"))
	path, query, _ := bytes.Cut(target, []byte("?"))
	var t *tunnel
	data := 0
	count := func(text []byte, mayBeDigest bool) {
		for word := range words(unescaped(text), shortestWord) {
			if !looksEncoded(word) || (mayBeDigest && allHex(word) && slices.Contains(digestLengths, len(word))) {
				continue
			}
			if sum := digest(word); w.issued.get(sum) {
				w.issued.put(sum, true) // A token that is in use must not be forgotten.
				continue
			}
			if t == nil {
				t = w.tunnelTo(o, o.host)
			}
			if w.first(t, word) {
				data += len(word)
			}
		}
	}
	// Clients of registries and of apt ask for digests that may well be missing.
	count(path, !missing || bytes.Contains(path, []byte("/sha256")) || bytes.Contains(path, []byte("/by-hash/")))
	if missing || !slices.ContainsFunc(signatures, func(sign []byte) bool { return bytes.Contains(query, sign) }) {
		count(query, false)
	}
	eachValue(fields, ownFields, func(value []byte) { count(value, false) })
	if data > 0 {
		if t.add(o, data); t.data >= requestData {
			w.reportWith(t.evidence, spec.Tunnel, o.host, "%d characters of encoded data are in %d requests to %s", t.data, t.encoded, o.host)
		}
	}

	content := unpacked(o.body("response_body"), issuedBytes)
	for _, text := range [][]byte{o.body("response_head"), content[:min(len(content), issuedBytes)]} {
		for word := range words(unescaped(text), shortestWord) {
			w.issued.put(digest(word), true)
		}
	}
}
