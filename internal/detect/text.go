package detect

import (
	"bytes"
	"encoding/hex"
	"iter"
	"strings"
)

func isDigit(c byte) bool  { return '0' <= c && c <= '9' }
func isLetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }
func isAlnum(c byte) bool  { return isDigit(c) || isLetter(c) }
func isHex(c byte) bool    { return isDigit(c) || ('a' <= c|0x20 && c|0x20 <= 'f') }

// unescaped undoes a URL's escapes, twice over, and JSON's of a slash.
func unescaped(text []byte) []byte {
	for range 2 {
		if bytes.IndexByte(text, '%') < 0 && bytes.IndexByte(text, '\\') < 0 {
			break
		}
		out := make([]byte, 0, len(text))
		for i := 0; i < len(text); i++ {
			switch rest := text[i+1:]; {
			case text[i] == '%' && len(rest) >= 2 && isHex(rest[0]) && isHex(rest[1]):
				out, _ = hex.AppendDecode(out, rest[:2])
				i += 2
			case text[i] != '\\' || len(rest) == 0 || rest[0] != '/':
				out = append(out, text[i])
			}
		}
		text = out
	}
	return text
}

// words yields the runs of letters and digits that are at least so long.
func words(text []byte, least int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		start := 0
		for i := 0; i <= len(text); i++ {
			if i < len(text) && isAlnum(text[i]) {
				continue
			}
			if i-start >= least && !yield(text[start:i]) {
				return
			}
			start = i + 1
		}
	}
}

func allHex(word []byte) bool {
	return !bytes.ContainsFunc(word, func(c rune) bool { return !isHex(byte(c)) })
}

// looksEncoded tells hexadecimal, base32 and base64 from words that were run together, by how much of it
// cannot be pronounced. Entropy cannot, at these lengths.
func looksEncoded(word []byte) bool {
	if allHex(word) {
		return true
	}
	odd, consonants := 0, 0
	for i, c := range word {
		if consonants++; isDigit(c) || strings.IndexByte("aeiouy", c|0x20) >= 0 {
			consonants = 0
		}
		if consonants > 2 || (i > 0 && isDigit(c) != isDigit(word[i-1])) {
			odd++
		}
	}
	return odd*4 >= len(word)
}

// digest is FNV-1a. It has no seed, so that a replay gives the same.
func digest[T string | []byte](text T) uint64 {
	sum := uint64(14695981039346656037)
	for i := range len(text) {
		sum = (sum ^ uint64(text[i])) * 1099511628211
	}
	return sum
}
