// Package mistakes collects what is wrong with a file that a person wrote, so that one error names
// several, each with its place.
package mistakes

import (
	"errors"
	"fmt"
	"strings"
)

// Shown is how many an error names.
const Shown = 10

// counted is how many more are worth looking for.
const counted = 100

// A List is one file's mistakes. It is not safe for concurrent use.
type List struct {
	Filename string

	lines   []string
	more    int
	stopped bool
}

// Add records a mistake.
func (l *List) Add(line int, format string, args ...any) {
	l.AddError(fmt.Errorf("%s:%d: %s", l.Filename, line, fmt.Sprintf(format, args...)))
}

// AddError records one that names its own place.
func (l *List) AddError(err error) {
	switch {
	case l.stopped:
	case len(l.lines) == Shown:
		l.more++
	default:
		l.lines = append(l.lines, err.Error())
	}
}

// Fatal records a mistake after which there is no point in reading on.
func (l *List) Fatal(line int, format string, args ...any) {
	l.Add(line, format, args...)
	l.Stop()
}

// Stop makes the last mistake a fatal one.
func (l *List) Stop() { l.stopped = true }

// Full reports whether reading on would add nothing of use.
func (l *List) Full() bool { return l.stopped || l.more > counted }

// Err returns nil if there are none.
func (l *List) Err() error {
	if len(l.lines) == 0 {
		return nil
	}
	text := strings.Join(l.lines, "\n")
	if l.more > counted {
		text += fmt.Sprintf("\nand over %d more", counted)
	} else if l.more > 0 {
		text += fmt.Sprintf("\nand %d more", l.more)
	}
	return errors.New(text)
}
