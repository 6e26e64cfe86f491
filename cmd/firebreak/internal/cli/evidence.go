package cli

import (
	"bufio"
	"context"
	"errors"
	"io"
	"iter"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/har"
	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/pcapng"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// An exporter writes a file from the events of some kind after some id, and counts its records.
type exporter func(w io.Writer, events func(kind string, after uint64) iter.Seq2[*firebreakv1.Event, error]) (uint64, error)

func (a *app) evidence() *cobra.Command {
	archive := a.export("har -e NAME", "Export requests and responses as HAR 1.2", "requests", har.Write)
	capture := a.export("pcap -e NAME -o FILE", "Export the packets of sandboxes made with --capture, as pcapng", "packets", pcapng.Write)
	required(capture, "output")
	capture.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flag("output").Value.String() == "-" && isTerminal(os.Stdout) {
			return errors.New("a capture is not text; give -o FILE, or pipe it to `tshark -r -`")
		}
		return nil
	}
	return group("evidence", "Export, verify and redact an engagement's evidence",
		a.exportBundle(), a.verifyBundle(), a.reportBundle(), a.showBundle(), a.evidenceKey(), a.redact(), archive, capture)
}

func (a *app) export(use, short, records string, write exporter) *cobra.Command {
	var engagement, sandbox, path string
	cmd := a.call(use, short, 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		// This also finds a mistaken name before anything is written.
		var gaps uint64
		for _, err := range client.Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: engagement, Kinds: []string{"gap", "sandbox.lost"}}) {
			if gaps++; err != nil {
				return err
			}
		}
		var n, removed uint64
		err := writeOutput(path, func(w io.Writer) (err error) {
			buffered := bufio.NewWriter(w)
			n, err = write(buffered, func(kind string, after uint64) iter.Seq2[*firebreakv1.Event, error] {
				events := client.Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: engagement, Sandbox: sandbox, Kinds: []string{kind}, AfterId: after})
				return func(yield func(*firebreakv1.Event, error) bool) {
					events(func(e *firebreakv1.Event, err error) bool {
						if after == 0 && e.GetKind() == kind && slices.ContainsFunc(e.GetBodies(), (*firebreakv1.Body).GetRemoved) {
							removed++
						}
						return yield(e, err)
					})
				}
			})
			if err != nil {
				return err
			}
			return buffered.Flush()
		})
		if err == nil && gaps > 0 && !a.json {
			a.tell("%s may be missing: the log has %s; see `firebreak events --kind gap,sandbox.lost`", records, counted(gaps, "gap"))
		}
		if err == nil && removed > 0 && !a.json {
			a.tell("the data of %s has been redacted, or has expired; see `firebreak events --kind redaction`", counted(removed, "event"))
		}
		if err != nil || path == "" || path == "-" {
			return err
		}
		return a.result(object{{"id", path}, {records, n}, {"gaps", gaps}, {"removed", removed}})
	})
	cmd.Flags().StringVarP(&engagement, "engagement", "e", "", "whose evidence")
	cmd.Flags().StringVar(&sandbox, "sandbox", "", "only this sandbox's")
	cmd.Flags().StringVarP(&path, "output", "o", "", `the file to write, or "-" for standard output`)
	required(cmd, "engagement")
	return cmd
}
