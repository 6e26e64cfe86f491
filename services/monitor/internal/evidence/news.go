package evidence

import (
	"maps"
	"slices"
	"sync"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// news tells readers which logs have grown.
type news struct {
	mu      sync.Mutex
	awaited map[LogName]chan struct{}
	grown   LogSet
}

func (n *news) tell(log LogName) {
	n.grown.Add(log)
	n.mu.Lock()
	defer n.mu.Unlock()
	if next := n.awaited[log]; next != nil {
		close(next)
		delete(n.awaited, log)
	}
}

// Appended returns a channel that the log's next batch closes. Take it before reading.
func (s *Store) Appended(log LogName) <-chan struct{} {
	n := &s.news
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.awaited == nil {
		n.awaited = map[LogName]chan struct{}{}
	}
	if n.awaited[log] == nil {
		n.awaited[log] = make(chan struct{})
	}
	return n.awaited[log]
}

// Grown has the logs that have been appended to since it was last taken. It is for one reader.
func (s *Store) Grown() *LogSet { return &s.news.grown }

// A LogSet is logs that need attention. Its zero value is ready, and safe for concurrent use.
type LogSet struct {
	// Added is notified by Add.
	Added wait.Signal

	mu   sync.Mutex
	logs map[LogName]bool
}

// Add never blocks.
func (s *LogSet) Add(logs ...LogName) {
	defer s.Added.Notify()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.logs == nil {
		s.logs = map[LogName]bool{}
	}
	for _, log := range logs {
		s.logs[log] = true
	}
}

// Take empties the set.
func (s *LogSet) Take() []LogName {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer clear(s.logs)
	return slices.Collect(maps.Keys(s.logs))
}
