package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"slices"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/detect"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

func (a *app) replay() *cobra.Command {
	var termsPath string
	cmd := command("replay FILE [-f TERMS]", "Run the detectors over a bundle, or over what `events --json` printed, offline", 1, 1, func(ctx context.Context, args []string) error {
		terms, err := readMonitorTerms(termsPath)
		if err != nil {
			return err
		}
		file := os.Stdin
		if args[0] != "-" {
			if file, err = os.Open(args[0]); err != nil {
				return err
			}
			defer file.Close()
		}
		return a.runDetectors(ctx, detect.NewWith(terms), exportedEvents(args[0], file))
	})
	cmd.Flags().StringVarP(&termsPath, "file", "f", "", "an engagement file, or its monitor terms alone, to use in place of the log's own")
	return cmd
}

func readMonitorTerms(path string) (terms *firebreakv1.MonitorTerms, err error) {
	if path == "" {
		return terms, nil
	}
	data, err := readInput(path)
	if err != nil {
		return nil, err
	}
	text, err := engagement.Decode(path, data)
	if err != nil {
		return nil, err
	}
	return engagement.ParseMonitor(path, text)
}

// exportedEvents reads either kind of export. It leaves out a bundle's late log, as the monitor does.
func exportedEvents(name string, from io.Reader) iter.Seq2[*firebreakv1.Event, error] {
	const magic = "firebreak-bundle"
	in := bufio.NewReader(from)
	if start, _ := in.Peek(len(magic)); string(start) != magic {
		return printedEvents(name, in)
	}
	return func(yield func(*firebreakv1.Event, error) bool) {
		reader, err := bundle.Open(in, "")
		if err != nil {
			yield(nil, fmt.Errorf("%s: %w", name, err))
			return
		}
		for record, err := range reader.Records() {
			if err != nil {
				yield(nil, fmt.Errorf("%s: %w", name, err))
				return
			}
			if !record.Late && !yield(record.Event, nil) {
				return
			}
		}
	}
}

func (a *app) runDetectors(ctx context.Context, detectors *detect.Watcher, events iter.Seq2[*firebreakv1.Event, error]) error {
	var read, last, raised, bare uint64
	for e, err := range events {
		switch {
		case err != nil:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case e.GetId() <= last:
			return fmt.Errorf("event %d follows event %d; give one log, in its own order", e.GetId(), last)
		}
		read, last = read+1, e.GetId()
		if slices.ContainsFunc(e.GetBodies(), func(b *firebreakv1.Body) bool { return b.GetSize() > 0 && len(b.GetData()) == 0 }) {
			bare++
		}
		for _, alert := range detectors.Feed(e) {
			raised++
			alert.Id = raised
			if err := a.result(alert, replayedLine(alert)); err != nil {
				return err
			}
		}
	}
	if read == 0 {
		return errors.New("the file has no events")
	}
	if read < last {
		a.tell("the file lacks %s, so the detectors may have missed some things and mistaken others", counted(last-read, "event"))
	}
	if bare > 0 {
		a.tell("the bodies of %s are absent, and were not searched", counted(bare, "event"))
	}
	if !a.json {
		a.tell("read %s; alerts and findings: %d", counted(read, "event"), raised)
	}
	return nil
}

func replayedLine(e *firebreakv1.Event) string {
	detail := e.GetAlert()
	return fmt.Sprintf("%s %-19s %-16s %-14s %s (events %v)", when(e.GetTime()), e.GetSandbox(), detail.GetAction(), detail.GetDetector(), e.GetReason(), detail.GetEvidence())
}
