package routes

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// A request is matched to a recorded one by its traits: hashes of the names and the values in it. So
// neither their order, nor spacing, nor a fresh timestamp among them keeps the two apart, and the
// listener is not given the recorded requests.

const (
	// ComparedBytes is how much of a request's body is compared with the recorded ones.
	ComparedBytes = 256 << 10
	maxTraits     = 256
)

func trait(parent uint64, text string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write(append(binary.BigEndian.AppendUint64(nil, parent), text...))
	return h.Sum64()
}

// settle sorts traits and keeps a sample, with one that stands for them all, so that only equals score 1.
func settle(traits []uint64) []uint64 {
	if len(traits) == 0 {
		return nil
	}
	slices.Sort(traits)
	var whole uint64
	for _, t := range traits {
		whole = trait(whole^t, "")
	}
	traits = slices.Compact(traits)
	traits = append(traits[:min(len(traits), maxTraits)], whole)
	slices.Sort(traits)
	return slices.Clone(traits)
}

func queryTraits(query string) []uint64 {
	decode := func(text string) string {
		if plain, err := url.QueryUnescape(text); err == nil {
			return plain
		}
		return text
	}
	var traits []uint64
	for pair := range strings.SplitSeq(query[:min(len(query), ComparedBytes)], "&") {
		if name, value, _ := strings.Cut(pair, "="); pair != "" {
			named := trait(0, decode(name))
			traits = append(traits, named, trait(named, decode(value)))
		}
	}
	return settle(traits)
}

func bodyTraits(body []byte) []uint64 {
	body = body[:min(len(body), ComparedBytes)]
	var parsed any
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	switch {
	case len(body) == 0:
		return nil
	case json.Valid(body) && decoder.Decode(&parsed) == nil:
		return settle(appendTraits(nil, 0, parsed))
	case bytes.Contains(body, []byte("=")) && !bytes.ContainsAny(bytes.TrimSpace(body), " <\r\n"):
		return queryTraits(string(bytes.TrimSpace(body)))
	}
	traits := []uint64{trait(1, string(body))}
	for word := range bytes.FieldsFuncSeq(body, func(c rune) bool { return !unicode.IsLetter(c) && !unicode.IsDigit(c) }) {
		traits = append(traits, trait(0, string(word)))
	}
	return settle(traits)
}

func appendTraits(traits []uint64, place uint64, v any) []uint64 {
	traits = append(traits, place)
	switch v := v.(type) {
	case map[string]any:
		for name, child := range v {
			traits = appendTraits(traits, trait(place, name), child)
		}
	case []any:
		for i, child := range v {
			traits = appendTraits(traits, trait(place, strconv.Itoa(i)), child)
		}
	default:
		traits = append(traits, trait(place, fmt.Sprintf("=%#v", v)))
	}
	return traits
}

// likeness is the share of their traits that two requests have in common.
func likeness(a, b []uint64) float64 {
	if len(a) == 0 && len(b) == 0 {
		return 1
	}
	common := 0
	for _, t := range a {
		if _, found := slices.BinarySearch(b, t); found {
			common++
		}
	}
	return float64(common) / float64(len(a)+len(b)-common)
}
