package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const passphraseVariable = "FIREBREAK_BACKUP_PASSPHRASE"

// passphraseFlag returns what reads a backup's passphrase, less one line end.
func passphraseFlag(cmd *cobra.Command) func() ([]byte, error) {
	path := cmd.Flags().String("passphrase-file", "", "a `FILE` with the backup's passphrase or key, or else "+passphraseVariable)
	return func() ([]byte, error) {
		if *path == "" {
			if value := os.Getenv(passphraseVariable); value != "" {
				return []byte(value), nil
			}
			return nil, errors.New("a backup is encrypted; give --passphrase-file, or set " + passphraseVariable)
		}
		value, err := readUpTo(*path, backup.MaxPassphrase+2)
		return bytes.TrimSuffix(value, []byte("\n")), err
	}
}

func (a *app) backUp() *cobra.Command {
	var path string
	var passphrase func() ([]byte, error)
	cmd := a.call("backup -o FILE", "Write the cluster's records, secrets and evidence to one encrypted file", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		secret, err := passphrase()
		if err != nil {
			return err
		}
		if path == "" || (path == "-" && isTerminal(os.Stdout)) {
			return errors.New("a backup is not text; give -o FILE, or pipe it")
		}
		var made *firebreak.Backup
		err = writeOutput(path, func(w io.Writer) (err error) {
			made, err = client.BackUp(ctx, w, secret)
			return err
		})
		if err != nil {
			return err
		}
		for _, notice := range made.Notices {
			a.tell("%s", notice)
		}
		if path == "-" {
			return nil
		}
		return a.result(object{{"id", made.ID}, {"file", path}, {"create_time", made.Time}, {"notices", append([]string{}, made.Notices...)}}, made.ID)
	})
	cmd.Flags().StringVarP(&path, "output", "o", "", `the file to write, or "-" for standard output`)
	required(cmd, "output")
	passphrase = passphraseFlag(cmd)
	return cmd
}

func (a *app) restore() *cobra.Command {
	var check bool
	var passphrase func() ([]byte, error)
	cmd := command("restore FILE", "Restore a backup into an empty cluster, with its open engagements paused", 1, 1, func(ctx context.Context, args []string) error {
		secret, err := passphrase()
		if err != nil {
			return err
		}
		file, err := os.Open(args[0])
		if err != nil {
			return err
		}
		defer file.Close()
		if check {
			found, err := firebreak.CheckBackup(file, secret)
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			return a.result(object{{"id", found.ID}, {"state", "whole"}, {"create_time", found.Time}}, found.ID+" of "+found.Time.Format(time.RFC3339)+" is whole")
		}
		client, err := a.connect()
		if err != nil {
			return err
		}
		defer client.Close()
		reply, err := client.RestoreBackup(ctx, file, secret)
		if err != nil {
			return fmt.Errorf("restoring %s: %w", args[0], err)
		}
		return a.result(reply, restoreLines(reply)...)
	})
	cmd.Flags().BoolVar(&check, "check", false, "only check that the file is whole, with no cluster")
	passphrase = passphraseFlag(cmd)
	return cmd
}

func restoreLines(reply *firebreakv1.RestoreBackupResponse) []string {
	counts := func(of map[string]uint64) string {
		pairs := map[string]string{}
		for kind, n := range of {
			pairs[kind] = fmt.Sprint(n)
		}
		return pairsText(pairs)
	}
	lines := details("backup", reply.GetId(), "made", when(reply.GetCreateTime()), "restored", counts(reply.GetRestored()),
		"paused", counted(reply.GetPaused(), "engagement"), "lost", counts(reply.GetLost()))
	for _, loss := range reply.GetLosses() {
		lines = append(lines, details("lost "+loss.GetKind(), strings.TrimPrefix(loss.GetTenant()+"/"+loss.GetId(), "/"))...)
	}
	return append(lines, reply.GetNotices()...)
}
