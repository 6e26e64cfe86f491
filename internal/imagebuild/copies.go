package imagebuild

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/archive"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/oci"
)

// A Copy puts a file of the client's, or what a directory holds, at an absolute path in the image. A file goes
// into To if that ends with a slash. All is owned by root and keeps its permissions. Links inside a
// directory stay links, so nothing outside it is read.
type Copy struct {
	From, To string
	// Content is the one file, with mode 0644, if From is empty.
	Content []byte
	// Directory, unless it is 0, is the mode of one to make at To if there is none, and nothing is copied. Like a
	// volume, it is neither filled nor hidden by a later copy to a directory above it.
	Directory int64
	// Replace has a directory hide what a container image has at To, as a mount would. Other copies stay.
	Replace bool
}

// copies are read once, so that what is sent is what was named.
type copies struct {
	// file is a tar without the destinations' parents, which the image may have as it likes.
	file    *os.File
	entries int
	// digest leaves out times, which differ between checkouts.
	digest []byte
	// emptied are the directories that Replace applies to.
	emptied []emptied
	// made has the destinations of those with a Directory.
	made []string

	out   *tar.Writer
	sum   hash.Hash
	bytes int64
}

type emptied struct {
	path   string
	spared []string
}

func packCopies(ctx context.Context, dir string, list []Copy) (*copies, error) {
	file, err := oci.TempFile()
	if err != nil {
		return nil, err
	}
	buffered := bufio.NewWriterSize(file, chunk.Size)
	c := &copies{file: file, out: tar.NewWriter(buffered), sum: sha256.New()}
	for _, one := range list {
		if err := c.add(ctx, dir, one); err != nil {
			file.Close()
			return nil, fmt.Errorf("copying %s to %s: %w", cmp.Or(one.From, "a file"), one.To, err)
		}
	}
	if err := errors.Join(c.out.Close(), buffered.Flush()); err != nil {
		file.Close()
		return nil, err
	}
	c.digest = c.sum.Sum(nil)
	return c, nil
}

func (c *copies) reader() io.Reader {
	return bufio.NewReaderSize(io.NewSectionReader(c.file, 0, 1<<62), chunk.Size)
}

func (c *copies) layOver(ctx context.Context, tree *oci.Tree) error {
	for _, dir := range c.emptied {
		if err := tree.Empty(dir.path, dir.spared...); err != nil {
			return err
		}
	}
	return tree.Copy(ctx, c.reader())
}

func (c *copies) add(ctx context.Context, dir string, one Copy) error {
	from, to := one.From, one.To
	into := strings.HasSuffix(to, "/") || path.Clean(to) == "/"
	switch {
	case !path.IsAbs(to):
		return errors.New("the destination must be an absolute path")
	case one.Directory != 0 && path.Clean(to) == "/":
		return nil
	case one.Directory != 0:
		c.hide(one)
		c.made = append(c.made, path.Clean(to))
		return c.write(&tar.Header{Typeflag: tar.TypeDir, Name: to, Mode: one.Directory}, strings.NewReader(""))
	case from == "" && into:
		return errors.New("the destination must name a file")
	case from == "":
		return c.write(&tar.Header{Typeflag: tar.TypeReg, Name: to, Size: int64(len(one.Content)), Mode: 0o644}, bytes.NewReader(one.Content))
	case !filepath.IsAbs(from):
		from = filepath.Join(dir, from)
	}
	info, err := os.Stat(from)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		c.hide(one)
		return c.addDirectory(ctx, from, to)
	case !info.Mode().IsRegular():
		return errors.New("it is not a file or a directory")
	}
	file, err := os.Open(from)
	if err != nil {
		return err
	}
	defer file.Close()
	if into {
		to = path.Join(to, filepath.Base(from))
	}
	return c.write(&tar.Header{Typeflag: tar.TypeReg, Name: to, Size: info.Size(), Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}, file)
}

func (c *copies) hide(one Copy) {
	if one.Replace {
		c.emptied = append(c.emptied, emptied{one.To, c.madeWithin(one.To)})
		fmt.Fprintf(c.sum, "empty %q\n", path.Clean(one.To))
	}
}

func (c *copies) madeWithin(dir string) []string {
	prefix := strings.TrimSuffix(path.Clean(dir), "/") + "/"
	return slices.DeleteFunc(slices.Clone(c.made), func(name string) bool { return !strings.HasPrefix(name, prefix) })
}

func (c *copies) addDirectory(ctx context.Context, from, to string) error {
	r, w := io.Pipe()
	defer r.Close() // This ends the goroutine.
	go func() { w.CloseWithError(archive.Pack(w, from)) }()
	in, before, spared := tar.NewReader(r), c.entries, c.madeWithin(to)
	for ctx.Err() == nil {
		header, err := in.Next()
		switch {
		case errors.Is(err, io.EOF) && c.entries == before && path.Clean(to) != "/":
			return c.write(&tar.Header{Typeflag: tar.TypeDir, Name: to, Mode: 0o755}, in)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		header.Name = path.Join(to, header.Name)
		if slices.ContainsFunc(spared, func(dir string) bool { return strings.HasPrefix(header.Name+"/", dir+"/") }) {
			continue
		}
		if err := c.write(header, in); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (c *copies) write(header *tar.Header, contents io.Reader) error {
	header.Name, header.Format, header.PAXRecords = path.Clean(header.Name)[1:], tar.FormatPAX, nil
	c.entries++
	if c.bytes += header.Size; c.bytes > oci.MaxBytes || c.entries > oci.MaxEntries {
		return fmt.Errorf("the copies are over %d GiB or %d entries", oci.MaxBytes>>30, oci.MaxEntries)
	}
	fmt.Fprintf(c.sum, "%q %c %o %q %d\n", header.Name, header.Typeflag, header.Mode, header.Linkname, header.Size)
	if err := c.out.WriteHeader(header); err != nil {
		return err
	}
	_, err := io.CopyN(io.MultiWriter(c.out, c.sum), contents, header.Size)
	return err
}
