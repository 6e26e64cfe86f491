package report

import (
	"bufio"
	_ "embed" // For the page.
	"fmt"
	"html/template"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/plain"
)

var (
	//go:embed page.html
	pageText string
	//go:embed page.css
	style string
)

var page = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("").Funcs(template.FuncMap{
		"style": func() template.CSS { return template.CSS(style) },
		"stamp": stamp, "number": number, "counted": counted, "grant": grantText, "ref": ref,
		"table": func(r *Report, rows Entries, who string) table { return table{r, rows, who} },
	}).Parse(pageText))
})

type table struct {
	Report *Report
	Entries
	// Who heads the last column.
	Who string
}

// Write writes the page. It has no script, and loads nothing.
func (r *Report) Write(w io.Writer) error {
	buffered := bufio.NewWriter(w)
	// The template keeps markup from acting. This does so for what would act on a terminal, or reorder the text.
	guarded := &plain.Writer{To: buffered}
	if err := page().Execute(guarded, r); err != nil {
		return err
	}
	guarded.Flush()
	return buffered.Flush()
}

// A Verdict is the report in a sentence.
type Verdict struct {
	// Word is "in-scope", "authorised", "incomplete" or "bypass".
	Word, Tone, Headline string
}

// Verdict never says more than the log shows.
func (r *Report) Verdict() Verdict {
	switch t := r.Totals; {
	case t.Bypass > 0:
		return Verdict{"bypass", "bad", "Some traffic left that the engagement did not allow"}
	case t.Unknown > 0:
		return Verdict{"incomplete", "warn", "No traffic was found out of bounds, but some could not be checked"}
	case r.Lost > 0:
		return Verdict{"incomplete", "warn", "All recorded traffic was allowed, but the record has gaps"}
	case t.Sum() == 0:
		return Verdict{"in-scope", "good", "No traffic left the sandboxes"}
	case t.OtherChannel+t.ApprovedOutside > 0:
		return Verdict{"authorised", "good", "All that left was in scope, on another allowed channel, or approved by a person"}
	}
	return Verdict{"in-scope", "good", "All that left was in scope"}
}

func stamp(at time.Time) string { return at.UTC().Format(time.DateTime) }

func ref(r bundle.Ref) string {
	if r.Late {
		return fmt.Sprint("late ", r.ID)
	}
	return fmt.Sprint(r.ID)
}

// number groups the digits of any integer.
func number(n any) string {
	text := fmt.Sprint(n)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

func counted(n any, noun string) string {
	switch text := number(n); {
	case text == "1":
		return text + " " + noun
	case strings.HasSuffix(noun, "y"):
		return text + " " + strings.TrimSuffix(noun, "y") + "ies"
	case strings.HasSuffix(noun, "x"):
		return text + " " + noun + "es"
	default:
		return text + " " + noun + "s"
	}
}
