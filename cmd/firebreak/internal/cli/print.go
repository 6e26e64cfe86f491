package cli

import (
	"fmt"
	"iter"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/phrase"
	"github.com/firebreak-dev/firebreak/internal/plain"
)

// result prints value with --json, and otherwise the lines.
func (a *app) result(value any, lines ...string) error {
	if resource, ok := value.(proto.Message); ok {
		value = describe(resource)
	}
	if a.json {
		return writeJSON(a.stdout, value)
	}
	for _, line := range lines {
		if _, err := fmt.Fprintln(a.stdout, plain.Line(line)); err != nil {
			return err
		}
	}
	return nil
}

// details turns pairs of label and value into aligned lines, leaving out empty values.
func details(pairs ...string) []string {
	var lines []string
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			lines = append(lines, fmt.Sprintf("%-15s %s", pair[0], pair[1]))
		}
	}
	return lines
}

// list prints a table, or with --json an object a line.
func list[T proto.Message](a *app, items iter.Seq2[T, error], heading string, row func(T) []string) error {
	table := tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0)
	if !a.json {
		fmt.Fprintln(table, strings.ReplaceAll(heading, " ", "\t"))
	}
	for item, err := range items {
		if err != nil {
			return err
		}
		if a.json {
			if err := a.result(item); err != nil {
				return err
			}
			continue
		}
		cells := row(item)
		for i := range cells {
			cells[i] = plain.Line(cells[i])
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func when(at *timestamppb.Timestamp) string {
	if at == nil {
		return "never"
	}
	return at.AsTime().Format(time.RFC3339)
}

func pairsText(pairs map[string]string) string {
	var items []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		items = append(items, key+"="+pairs[key])
	}
	return strings.Join(items, " ")
}

func counted(n uint64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func joinParts(parts []string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), " ")
}

func labelled(label, value string) string {
	if value == "" {
		return ""
	}
	return label + " " + value
}

// spelled quotes the arguments that would not read as one word.
func spelled(argv []string) (words []string) {
	for _, arg := range argv {
		if arg == "" || strings.ContainsAny(arg, " \"'") {
			arg = strconv.Quote(arg)
		}
		words = append(words, arg)
	}
	return words
}

// detailsOf returns a line of details for each value.
func detailsOf(label string, values []string) (lines []string) {
	for _, value := range values {
		lines = append(lines, details(label, value)...)
	}
	return lines
}

func mebibytes(n uint64) string { return fmt.Sprintf("%.1fMiB", float64(n)/(1<<20)) }

func markIf(applies bool, mark string) string {
	if !applies {
		return ""
	}
	return "[" + mark + "]"
}

func bodies(n uint64) string { return strings.Replace(counted(n, "body"), "bodys", "bodies", 1) }

func every[T any](items []T) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for _, item := range items {
			if !yield(item, nil) {
				return
			}
		}
	}
}

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

func (a *app) printError(err error) {
	code, message := status.Code(err), phrase.Error(err)
	if code == codes.Unavailable && strings.HasPrefix(message, "connection error") {
		message = "cannot reach Firebreak; is `firebreak dev` running? " + message
	}
	if a.json {
		name := strings.ToLower(wordStart.ReplaceAllString(code.String(), "${1}_$2"))
		_ = writeJSON(a.stderr, object{{"error", message}, {"code", name}})
		return
	}
	a.tell("%s", message)
}

// tell writes a remark on standard error.
func (a *app) tell(format string, args ...any) {
	fmt.Fprintln(a.stderr, "firebreak: "+plain.Text(fmt.Sprintf(format, args...)))
}

// note writes a notice on standard error: as an object with --json, as errors are.
func (a *app) note(notice string) {
	if a.json {
		_ = writeJSON(a.stderr, object{{"notice", notice}})
	} else {
		a.tell("note: %s", notice)
	}
}
