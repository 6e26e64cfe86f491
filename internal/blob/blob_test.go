package blob_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/sync/errgroup"

	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func fails(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, blob.ErrNotFound) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func holds(t *testing.T, s *blob.Store, key string, want []byte) {
	t.Helper()
	if got, err := s.Get(t.Context(), key, int64(len(want))); err != nil || !bytes.Equal(got, want) {
		t.Errorf("%s: got %.20q and %v, want %.20q", key, got, err, want)
	}
}

func keys(t *testing.T, s *blob.Store, prefix string) (found []string) {
	t.Helper()
	for o, err := range s.List(t.Context(), prefix) {
		testenv.Check(t, err)
		found = append(found, fmt.Sprint(o.Key, ":", o.Size))
	}
	return slices.Sorted(slices.Values(found))
}

func suite(t *testing.T, store func(testing.TB) *blob.Store) {
	for name, test := range map[string]func(*testing.T, *blob.Store){
		"what is put is got": putAndGet, "a put that fails changes nothing": failedPut, "prefixes": prefixes, "bad keys": badKeys,
	} {
		t.Run(name, func(t *testing.T) { test(t, store(t)) })
	}
}

func putAndGet(t *testing.T, s *blob.Store) {
	ctx := t.Context()
	testenv.Check(t, s.Ping(ctx))
	large := make([]byte, 17<<20) // It goes to S3 in parts.
	_, _ = rand.Read(large)
	for _, data := range [][]byte{large, {}, []byte("0123456789")} {
		testenv.Check(t, s.Put(ctx, "a/@b+*/c.blob", data))
		holds(t, s, "a/@b+*/c.blob", data)
	}
	const key = "a/@b+*/c.blob"
	part, errPart := s.GetRange(ctx, key, 7, 3)
	o, errStat := s.Stat(ctx, key)
	r, err := s.Open(ctx, key)
	testenv.Check(t, errors.Join(err, errPart, errStat))
	defer r.Close()
	if all, err := io.ReadAll(r); err != nil || string(all) != "0123456789" || string(part) != "789" || o.Size != 10 || o.Time.IsZero() {
		t.Errorf("got %q, %q, %v and %v", all, part, o, err)
	}
	_, err = s.GetRange(ctx, key, 7, 4)
	fails(t, err, "has no 4 bytes at 7")
	_, err = s.GetRange(ctx, key, 70, 1<<50)
	fails(t, err, key)
	_, err = s.Get(ctx, key, 9)
	fails(t, err, "more than 9 bytes")

	testenv.Check(t, errors.Join(s.Delete(ctx, key), s.Delete(ctx, key), s.Delete(ctx, "never/was")))
	_, err = s.Get(ctx, key, 10)
	_, errPart = s.GetRange(ctx, key, 1, 1)
	_, errStat = s.Stat(ctx, key)
	for _, err := range []error{err, errPart, errStat} {
		if !errors.Is(err, blob.ErrNotFound) {
			t.Errorf("once it is deleted: %v", err)
		}
	}
}

func failedPut(t *testing.T, s *blob.Store) {
	testenv.Check(t, s.Put(t.Context(), "a/old", []byte("old")))
	for _, key := range []string{"a/old", "a/new"} {
		fails(t, s.PutFrom(t.Context(), key, io.MultiReader(strings.NewReader("half"), iotest.ErrReader(errors.New("broken")))), "broken")
	}
	if got := fmt.Sprint(keys(t, s, "")); got != "[a/old:3]" {
		t.Errorf("it has %s", got)
	}
}

func prefixes(t *testing.T, s *blob.Store) {
	all := []string{"ab/x", "a-b/x", "b"}
	count := testenv.Size(30, 1100) // S3 lists a thousand at a time.
	for i := range count {
		all = append(all, fmt.Sprint("a/", i%3, "/", i))
	}
	var puts errgroup.Group
	puts.SetLimit(8)
	for _, key := range all {
		puts.Go(func() error { return s.Put(t.Context(), key, []byte("x")) })
	}
	testenv.Check(t, puts.Wait())
	if got := len(keys(t, s, "a/")); got != count || len(keys(t, s, "none/")) > 0 {
		t.Errorf("%d are listed, of %d", got, count)
	}
	testenv.Check(t, errors.Join(s.DeletePrefix(t.Context(), "a/"), s.DeletePrefix(t.Context(), "a/"), s.DeletePrefix(t.Context(), "b/")))
	if got := fmt.Sprint(keys(t, s, "")); got != "[a-b/x:1 ab/x:1 b:1]" {
		t.Errorf("it has %s", got)
	}
	fails(t, s.DeletePrefix(t.Context(), "a"), "must end in a slash")
	fails(t, s.DeletePrefix(t.Context(), ""), "needs a prefix")
}

func badKeys(t *testing.T, s *blob.Store) {
	for _, key := range []string{"", "../x", "a/../b", "/a", "a//b", "a/", "a b", "a\x00", "x.tmp", strings.Repeat("a/", 300) + "a"} {
		_, err := s.Get(t.Context(), key, 1)
		for _, err := range []error{err, s.Put(t.Context(), key, nil), s.Delete(t.Context(), key), s.DeletePrefix(t.Context(), key+"/")} {
			fails(t, err, "cannot name a blob")
		}
	}
}

func TestADirectory(t *testing.T) {
	suite(t, storetest.Dir)
	dir := t.TempDir()
	s, err := blob.OpenDir(dir)
	testenv.Check(t, err)
	defer s.Close()
	testenv.Check(t, s.Put(t.Context(), "a/b", []byte("x")))
	testenv.Check(t, os.WriteFile(filepath.Join(dir, "a/c.1f.tmp"), []byte("left by a crash"), 0o600))
	if info, err := os.Stat(filepath.Join(dir, "a/b")); err != nil || info.Mode() != 0o600 || len(keys(t, s, "")) != 1 {
		t.Errorf("its file is %v, %v, among %s", info, err, keys(t, s, ""))
	}
	testenv.Check(t, s.DeletePrefix(t.Context(), "a/"))
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("it still has %v, %v", left, err)
	}
}

func TestS3(t *testing.T) {
	server := storetest.NewS3(t)
	suite(t, server.Store)

	t.Run("only its own files say who it is and whom it trusts", func(t *testing.T) {
		wrongKey := filepath.Join(t.TempDir(), "key")
		testenv.Check(t, os.WriteFile(wrongKey, []byte("{access_key_id: a, secret_access_key: b}"), 0o600))
		for want, change := range map[string]func(*blob.S3){
			"credentials_file is required": func(c *blob.S3) { c.CredentialsFile = "" },
			"no such file":                 func(c *blob.S3) { c.CredentialsFile = wrongKey + "-missing" },
			"must be YAML":                 func(c *blob.S3) { c.CredentialsFile = c.CAFile },
			"InvalidAccessKeyId":           func(c *blob.S3) { c.CredentialsFile = wrongKey },
			"unknown authority":            func(c *blob.S3) { c.CAFile = "" },
			"NoSuchBucket":                 func(c *blob.S3) { c.Bucket = "other" },
		} {
			config := server.Config()
			change(&config)
			s, err := blob.OpenS3(t.Context(), config, "")
			if err == nil {
				_, err = s.Get(t.Context(), "a", 1)
				s.Close()
			}
			fails(t, err, want)
		}
	})

	t.Run("it fails while the server is down, and loses nothing", func(t *testing.T) {
		s, data := server.Store(t), bytes.Repeat([]byte("x"), 100_000)
		testenv.Check(t, s.Put(t.Context(), "a", data))
		server.Stop()
		_, err := s.Get(t.Context(), "a", 1)
		fails(t, err, "connection refused")
		fails(t, s.Put(t.Context(), "b", nil), "connection refused")
		testenv.Check(t, server.Start(t.Context()))
		holds(t, s, "a", data)
	})
}
