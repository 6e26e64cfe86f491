package recheck

// recent is a map that forgets what has gone unused for longest, to keep between half of limit and limit.
type recent[K comparable, V any] struct {
	limit        int
	newer, older map[K]V
	forgot       bool
}

func (r *recent[K, V]) get(key K) (V, bool) {
	value, ok := r.newer[key]
	if !ok {
		if value, ok = r.older[key]; ok {
			r.put(key, value)
		}
	}
	return value, ok
}

func (r *recent[K, V]) put(key K, value V) {
	delete(r.older, key)
	if r.newer == nil || len(r.newer) >= r.limit/2 {
		r.forgot, r.older, r.newer = r.forgot || len(r.older) > 0, r.newer, map[K]V{}
	}
	r.newer[key] = value
}

func (r *recent[K, V]) take(key K) (V, bool) {
	value, found := r.get(key)
	delete(r.newer, key)
	return value, found
}
