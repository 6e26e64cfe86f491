package demo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

const bundleFile, keyFile, reportFile = name + ".bundle", name + ".key", name + ".html"

func (s *story) prove(ctx context.Context) error {
	s.step("Export the evidence, and check it as the client would: offline, with nothing but the public key.")
	if _, err := s.show(ctx, "evidence", "export", "-e", name, "-o", bundleFile); err != nil {
		return err
	}
	key, err := s.show(ctx, "evidence", "key")
	if err == nil {
		err = os.WriteFile(filepath.Join(s.dir, keyFile), []byte(key+"\n"), 0o600)
	}
	if err != nil {
		return err
	}
	if _, err := s.show(ctx, "evidence", "verify", bundleFile, "--key", keyFile); err != nil {
		return err
	}
	s.result.Verified = true
	if _, err := s.show(ctx, "evidence", "report", bundleFile, "--key", keyFile, "-o", reportFile); err != nil || s.keep == "" {
		return err
	}
	for _, file := range []string{bundleFile, keyFile, reportFile} {
		data, err := os.ReadFile(filepath.Join(s.dir, file))
		path := filepath.Join(s.keep, file)
		if err == nil {
			_ = os.Remove(path) // As root, it must not write through a link.
			err = writeNew(path, data)
		}
		if err != nil {
			return fmt.Errorf("keeping %s: %w", file, err)
		}
	}
	s.result.Report = filepath.Join(s.keep, reportFile)
	s.say("Open %s in a browser. The bundle and the key are beside it.", s.result.Report)
	return nil
}

func writeNew(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}
