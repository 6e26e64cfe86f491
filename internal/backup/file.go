// Package backup is the format of a cluster's backup. Its contents are what a scheduler sends and takes:
// pieces, each after its length, and last their hash. Its file is those contents under a passphrase, which
// only the client sees. Both are read and written as streams.
package backup

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"golang.org/x/crypto/argon2"
)

// A file is a line that names its format, a salt, and then the contents in chunks under AES-256-GCM. The key
// is Argon2id's, with RFC 9106's second set of parameters. As in the STREAM construction, a chunk's nonce is
// its number and whether it is the last, so none can be moved, repeated or cut off.
const (
	magic     = "firebreak backup "
	firstLine = magic + "1\n"
	saltSize  = 32
	chunkSize = 64 << 10

	argonPasses, argonKiB, argonLanes = 3, 64 << 10, 4

	// MinPassphrase and MaxPassphrase are in bytes.
	MinPassphrase, MaxPassphrase = 12, 4096
)

type chunks struct {
	aead   cipher.AEAD
	number uint64
}

func newChunks(passphrase, salt []byte) (chunks, error) {
	if len(passphrase) < MinPassphrase || len(passphrase) > MaxPassphrase {
		return chunks{}, fmt.Errorf("a backup's passphrase must have from %d to %d bytes", MinPassphrase, MaxPassphrase)
	}
	block, err := aes.NewCipher(argon2.IDKey(passphrase, salt, argonPasses, argonKiB, argonLanes, 32))
	if err != nil {
		return chunks{}, err
	}
	aead, err := cipher.NewGCM(block)
	return chunks{aead: aead}, err
}

func (c *chunks) nextNonce(last bool) []byte {
	nonce := make([]byte, c.aead.NonceSize())
	if binary.BigEndian.PutUint64(nonce[3:], c.number); last {
		nonce[11] = 1
	}
	c.number++
	return nonce
}

type encrypter struct {
	chunks
	to      io.Writer
	pending []byte
}

// Encrypt begins a file. It is whole once the result has been closed, which leaves to open.
func Encrypt(to io.Writer, passphrase []byte) (io.WriteCloser, error) {
	salt := make([]byte, saltSize)
	rand.Read(salt)
	c, err := newChunks(passphrase, salt)
	if err == nil {
		_, err = to.Write(append([]byte(firstLine), salt...))
	}
	if err != nil {
		return nil, err
	}
	return &encrypter{c, to, make([]byte, 0, chunkSize+c.aead.Overhead())}, nil
}

func (e *encrypter) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		n := min(len(data)-written, chunkSize-len(e.pending))
		if e.pending, written = append(e.pending, data[written:written+n]...), written+n; len(e.pending) == chunkSize {
			err = e.flush(false)
		}
	}
	return written, err
}

// Close writes the last chunk, which is the only one that is not full.
func (e *encrypter) Close() error { return e.flush(true) }

func (e *encrypter) flush(last bool) error {
	_, err := e.to.Write(e.aead.Seal(e.pending[:0], e.nextNonce(last), e.pending, []byte(firstLine)))
	e.pending = e.pending[:0]
	return err
}

type decrypter struct {
	chunks
	from           io.Reader
	buffer, unread []byte
	err            error
}

// Decrypt returns a file's contents. They end with io.EOF only if all of the file is as it was written.
func Decrypt(from io.Reader, passphrase []byte) (io.Reader, error) {
	head := make([]byte, len(firstLine)+saltSize)
	n, err := io.ReadFull(from, head)
	switch short := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF); {
	case err != nil && !short:
		return nil, err
	case !bytes.HasPrefix(head, []byte(magic)):
		return nil, errors.New("it is not a Firebreak backup")
	case short:
		return nil, fmt.Errorf("the backup is cut short, at byte %d", n)
	case !bytes.HasPrefix(head, []byte(firstLine)):
		return nil, errors.New("the backup has a format that this version does not read; upgrade Firebreak")
	}
	c, err := newChunks(passphrase, head[len(firstLine):])
	if err != nil {
		return nil, err
	}
	return &decrypter{chunks: c, from: from, buffer: make([]byte, chunkSize+c.aead.Overhead())}, nil
}

func (d *decrypter) Read(into []byte) (int, error) {
	for len(d.unread) == 0 {
		if d.err != nil {
			return 0, d.err
		}
		d.unread, d.err = d.next()
	}
	n := copy(into, d.unread)
	d.unread = d.unread[n:]
	return n, nil
}

func (d *decrypter) next() ([]byte, error) {
	offset := uint64(len(firstLine)+saltSize) + d.number*uint64(len(d.buffer))
	n, err := io.ReadFull(d.from, d.buffer)
	last := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
	if err != nil && !last {
		return nil, err
	}
	text, err := d.aead.Open(d.buffer[:0], d.nextNonce(last), d.buffer[:n], []byte(firstLine))
	switch {
	case err != nil && d.number == 1:
		return nil, errors.New("the passphrase is wrong, or the backup is damaged or cut short")
	case err != nil:
		return nil, fmt.Errorf("the backup is damaged or cut short, after byte %d", offset)
	case last:
		return text, io.EOF
	}
	return text, nil
}
