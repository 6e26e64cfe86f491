package meter

import "container/list"

// A waiter is a call to Follow. It stands in the queue of one bucket that holds it up.
type waiter struct {
	sandbox string
	buckets []*bucket
	// left is how many it has yet to be given. done is closed when that reaches zero.
	left int
	done chan struct{}

	queue *queue
	place *list.Element
}

// A queue serves sandboxes in turn, and each one's waiters in order.
type queue struct {
	turns list.List // Of *line.
	lines map[string]*line
}

type line struct {
	waiters list.List // Of *waiter.
	turn    *list.Element
}

func (q *queue) empty() bool { return q.turns.Len() == 0 }

func (q *queue) add(w *waiter) {
	l := q.lines[w.sandbox]
	if l == nil {
		if q.lines == nil {
			q.lines = map[string]*line{}
		}
		l = new(line)
		l.turn, q.lines[w.sandbox] = q.turns.PushBack(l), l
	}
	w.queue, w.place = q, l.waiters.PushBack(w)
}

// next returns the waiter whose turn it is, which stays in the queue.
func (q *queue) next() *waiter {
	l, _ := q.turns.Front().Value.(*line)
	q.turns.MoveToBack(l.turn)
	w, _ := l.waiters.Front().Value.(*waiter)
	return w
}

// leave takes a waiter out of the queue that it is in, if any.
func (w *waiter) leave() {
	if w.queue == nil {
		return
	}
	l := w.queue.lines[w.sandbox]
	if l.waiters.Remove(w.place); l.waiters.Len() == 0 {
		w.queue.turns.Remove(l.turn)
		delete(w.queue.lines, w.sandbox)
	}
	w.queue, w.place = nil, nil
}
