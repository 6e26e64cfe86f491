package detect

// generation is how many entries a table is sure to keep. It never has more than twice that.
const generation = 8192

// A recent is a map that forgets what was least lately put, and always in the same order.
type recent[K comparable, V any] struct{ young, old map[K]V }

func (r *recent[K, V]) get(key K) V {
	if value, ok := r.young[key]; ok {
		return value
	}
	return r.old[key]
}

// put reports whether it began a new generation.
func (r *recent[K, V]) put(key K, value V) (aged bool) {
	if _, known := r.young[key]; !known && (r.young == nil || len(r.young) == generation) {
		r.young, r.old, aged = map[K]V{}, r.young, true
	}
	r.young[key] = value
	return aged
}
