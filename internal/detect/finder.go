package detect

// keyBytes is the least that a needle has.
const keyBytes = 8

// folded makes capitals like small letters, both alphabets of base64 alike, and a space like a form's.
var folded = func() (table [256]byte) {
	for i := range table {
		if table[i] = byte(i); isLetter(byte(i)) {
			table[i] |= 0x20
		}
	}
	table['-'], table[' '], table['_'] = '+', '+', '/'
	return table
}()

// A sieve says quickly that a key is not in a table.
type sieve [1 << 12]uint64

func sieveBit(key uint64) uint64 { return key * 0x9e3779b97f4a7c15 >> (64 - 18) }

func (s *sieve) add(key uint64) { s[sieveBit(key)/64] |= 1 << (sieveBit(key) % 64) }

func (s *sieve) mayHave(key uint64) bool { return s[sieveBit(key)/64]&(1<<(sieveBit(key)%64)) != 0 }

// A finder looks for any number of needles in one pass.
type finder[T any] struct {
	sieve *sieve
	// byEnd has them by their last bytes, since placeholders all start alike.
	byEnd map[uint64][]needle[T]
}

type needle[T any] struct {
	text  string
	value T
}

func (f *finder[T]) empty() bool { return f.sieve == nil }

// add ignores a text that is shorter than keyBytes.
func (f *finder[T]) add(text string, value T) {
	if len(text) < keyBytes {
		return
	}
	if f.empty() {
		f.sieve, f.byEnd = new(sieve), map[uint64][]needle[T]{}
	}
	var key uint64
	for i := range len(text) {
		key = key<<8 | uint64(folded[text[i]])
	}
	f.sieve.add(key)
	f.byEnd[key] = append(f.byEnd[key], needle[T]{text, value})
}

// find calls found for each needle in text, with where it ends, until that returns false.
func (f *finder[T]) find(text []byte, found func(value T, end int) bool) {
	if f.empty() {
		return
	}
	var key uint64
	for i, c := range text {
		if key = key<<8 | uint64(folded[c]); !f.sieve.mayHave(key) {
			continue
		}
		for _, n := range f.byEnd[key] {
			if endsWith(text[:i+1], n.text) && !found(n.value, i+1) {
				return
			}
		}
	}
}

func endsWith(text []byte, end string) bool {
	if len(text) < len(end) {
		return false
	}
	for i, c := range text[len(text)-len(end):] {
		if folded[c] != folded[end[i]] {
			return false
		}
	}
	return true
}
