package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/mod/sumdb/note"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/report"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) evidenceKey() *cobra.Command {
	return a.call("key", "Print the public key that signs bundles, and then any earlier ones", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		keys, err := client.Bundles.GetEvidenceKey(ctx, &firebreakv1.GetEvidenceKeyRequest{})
		if err != nil {
			return err
		}
		for i, key := range append([]string{keys.GetPublicKey()}, keys.GetEarlierKeys()...) {
			if err := a.result(object{{"id", key}, {"key", key}, {"current", i == 0}}, key); err != nil {
				return err
			}
		}
		return nil
	})
}

func (a *app) exportBundle() *cobra.Command {
	var engagement, path string
	cmd := a.call("export -e NAME -o FILE", "Write the whole log as one bundle, which anyone can verify", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		r, err := saveBundle(ctx, client, engagement, path)
		if err != nil || path == "" || path == "-" {
			return err
		}
		return a.result(bundleObject(path, r), fmt.Sprintf("wrote %s: %s", path, bundleLine(r)))
	})
	cmd.Flags().StringVarP(&engagement, "engagement", "e", "", "whose evidence")
	cmd.Flags().StringVarP(&path, "output", "o", "", `the file to write, or "-" for standard output`)
	required(cmd, "engagement")
	required(cmd, "output")
	return cmd
}

// saveBundle verifies the bundle while it writes it, so that no file is left that would fail to verify.
func saveBundle(ctx context.Context, client *firebreak.Client, engagement, path string) (r *bundle.Reader, err error) {
	err = writeOutput(path, func(w io.Writer) (err error) {
		from, to := io.Pipe()
		defer from.Close()
		go func() { to.CloseWithError(client.ExportEvidence(ctx, engagement, to)) }()
		if r, err = bundle.Open(io.TeeReader(from, w), ""); err != nil {
			return err
		}
		return r.Verify()
	})
	if _, bad := errors.AsType[*bundle.Fault](err); bad {
		return nil, fmt.Errorf("the monitor's own copy of the log does not verify: %w", err)
	}
	return r, err
}

func bundleObject(id string, r *bundle.Reader) object {
	return object{
		{"id", id}, {"tenant", r.Tenant}, {"engagement", r.Engagement}, {"exported", r.Exported}, {"sealed", r.Sealed},
		{"events", r.Log.Size}, {"root", r.Log.Root}, {"late_events", r.Late.Size}, {"removed_bodies", r.Removed}, {"key", r.Key},
	}
}

func bundleLine(r *bundle.Reader) string {
	parts := []string{counted(uint64(r.Log.Size), "event") + " of " + r.Subject()}
	switch {
	case r.Sealed:
		parts = append(parts, "sealed")
	case bundle.IsAudit(r.Tenant):
		parts = append(parts, "as it was at "+r.Exported.Format(time.RFC3339))
	default:
		parts = append(parts, "not sealed, so more may follow "+r.Exported.Format(time.RFC3339))
	}
	if r.Late.Size > 0 {
		parts = append(parts, counted(uint64(r.Late.Size), "late event"))
	}
	if r.Removed > 0 {
		parts = append(parts, bodies(r.Removed)+" removed under signed redactions")
	}
	return strings.Join(parts, "; ")
}

// readKey takes what `evidence key` prints, with or without --json.
func readKey(path string) (string, error) {
	text, err := readUpTo(path, 256<<10)
	if err != nil {
		return "", err
	}
	var keys []string
	for objects := json.NewDecoder(bytes.NewReader(text)); ; {
		var printed struct{ Key string }
		if objects.Decode(&printed) != nil {
			break
		}
		keys = append(keys, printed.Key)
	}
	if keys == nil {
		keys = strings.Fields(string(text))
	}
	unreadable := func(key string) bool {
		_, err := note.NewVerifier(key)
		return err != nil
	}
	if len(keys) == 0 || slices.ContainsFunc(keys, unreadable) {
		return "", fmt.Errorf("%s does not hold a public key, as `firebreak evidence key` prints one", path)
	}
	return strings.Join(keys, "\n"), nil
}

// withBundle makes a command that reads a bundle offline. run must read every record before it believes any.
func (a *app) withBundle(use, short string, run func(path string, r *bundle.Reader, keyGiven bool) error) *cobra.Command {
	var keyFile string
	var cmd *cobra.Command
	cmd = command(use, short, 1, 1, func(ctx context.Context, args []string) (err error) {
		path, key, file := args[0], "", os.Stdin
		// An empty name, as from a variable that is not set, must not turn the check off.
		if cmd.Flag("key").Changed {
			if key, err = readKey(keyFile); err != nil {
				return err
			}
		}
		if path != "-" {
			if file, err = os.Open(path); err != nil {
				return err
			}
			defer file.Close()
		}
		defer context.AfterFunc(ctx, func() { file.Close() })()
		r, err := bundle.Open(file, key)
		if err == nil {
			if key == "" {
				a.tell("warning: with no --key, the bundle's own key is used, which shows only that it agrees with itself; anyone could have made it")
			}
			err = run(path, r, key != "")
		}
		fault, bad := errors.AsType[*bundle.Fault](err)
		if !bad {
			return err
		}
		if a.json {
			_ = a.result(object{{"id", path}, {"verified", false}, {"record", fault.Record.ID}, {"late", fault.Record.Late}, {"line", fault.Line}, {"reason", fault.Reason}})
		}
		return fmt.Errorf("%s does not verify: %w", path, err)
	})
	cmd.Flags().StringVar(&keyFile, "key", "", "a file with one or more public keys, as \"firebreak evidence key\" prints them")
	return cmd
}

func (a *app) verifyBundle() *cobra.Command {
	return a.withBundle("verify FILE [--key KEYFILE]", "Check a bundle offline, and name its first bad record", func(path string, r *bundle.Reader, keyGiven bool) error {
		if err := r.Verify(); err != nil {
			return err
		}
		return a.result(append(bundleObject(path, r), member{"verified", true}, member{"key_given", keyGiven}),
			fmt.Sprintf("verified %s: %s", path, bundleLine(r)), "root "+r.Log.Root.String(), "key  "+r.Key)
	})
}

func (a *app) showBundle() *cobra.Command {
	return a.withBundle("show FILE [--key KEYFILE]", "Print a bundle's events, each once it has been checked", func(_ string, r *bundle.Reader, _ bool) error {
		for record, err := range r.Records() {
			if err != nil {
				return err
			}
			line := eventLine(record.Event)
			if record.Late {
				line = "late " + line
			}
			var value object
			if a.json {
				value = append(describe(record.Event), member{"late", record.Late})
			}
			if err := a.result(value, line); err != nil {
				return err
			}
		}
		return nil
	})
}

func (a *app) reportBundle() *cobra.Command {
	var output string
	cmd := a.withBundle("report FILE [--key KEYFILE] [-o FILE]", "Verify a bundle, and write its report as one HTML file", func(path string, r *bundle.Reader, keyGiven bool) error {
		if output == "" && path != "-" {
			output = strings.TrimSuffix(path, filepath.Ext(path)) + ".html"
		}
		in, _ := os.Stat(path)
		if out, err := os.Stat(output); err == nil && in != nil && os.SameFile(in, out) {
			return fmt.Errorf("the report would replace the bundle %s; give another name with -o", path)
		}
		built, err := report.Build(r, keyGiven)
		if err != nil {
			return err
		}
		if err := writeOutput(output, built.Write); err != nil || output == "" || output == "-" {
			return err
		}
		verdict, t := built.Verdict(), built.Totals
		return a.result(append(bundleObject(output, r), object{
			{"key_given", keyGiven}, {"verdict", verdict.Word}, {"in_scope", t.InScope}, {"approved", t.Approved}, {"other_channel", t.OtherChannel},
			{"approved_out_of_scope", t.ApprovedOutside}, {"unchecked", t.Unknown}, {"not_allowed", t.Bypass}, {"denied", built.Stopped.Count()},
			{"alerts", built.Alerts.Count()}, {"gaps", built.Lost},
		}...), fmt.Sprintf("wrote %s: %s", output, bundleLine(r)), verdict.Headline+".")
	})
	cmd.Flags().StringVarP(&output, "output", "o", "", `the file to write, or "-" for standard output (default: the bundle's name, ending in .html)`)
	return cmd
}
