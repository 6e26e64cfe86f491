package backup

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"iter"
	"slices"

	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

const (
	format = 1
	// maxPiece has room for the largest record of etcd's, and PartSize for a part of a dump.
	maxPiece = 2 << 20
	// PartSize is the most that should go in one piece of a dump, or in one message.
	PartSize = 256 << 10
)

// A Writer writes a backup's contents.
type Writer struct {
	to  *bufio.Writer
	sum hash.Hash
}

// NewWriter gives the header its format, and writes it.
func NewWriter(to io.Writer, header *meshv1.BackupHeader) (*Writer, error) {
	w := &Writer{bufio.NewWriterSize(to, PartSize), sha256.New()}
	header.Format = format
	return w, w.Write(&meshv1.BackupPiece{Piece: &meshv1.BackupPiece_Header{Header: header}})
}

// Write adds a piece.
func (w *Writer) Write(piece *meshv1.BackupPiece) error {
	data, err := proto.Marshal(piece)
	if err != nil {
		return err
	}
	if len(data) > maxPiece {
		return fmt.Errorf("a piece of %d bytes is too large for a backup", len(data))
	}
	_, err = io.MultiWriter(w.to, w.sum).Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...))
	return err
}

// Close adds the hash, without which no Reader takes the contents.
func (w *Writer) Close() error {
	if err := w.Write(&meshv1.BackupPiece{Piece: &meshv1.BackupPiece_Sha256{Sha256: w.sum.Sum(nil)}}); err != nil {
		return err
	}
	return w.to.Flush()
}

// ErrInvalid is in each error that is the fault of the contents, and not of where they are read from.
var ErrInvalid = errors.New("the backup cannot be read")

// A Reader reads a backup's contents.
type Reader struct {
	Header *meshv1.BackupHeader

	from io.Reader
	sum  hash.Hash
}

// NewReader reads the header.
func NewReader(from io.Reader) (*Reader, error) {
	r := &Reader{from: bufio.NewReader(from), sum: sha256.New()}
	piece, err := r.read()
	switch r.Header = piece.GetHeader(); {
	case err != nil:
		return nil, err
	case r.Header.GetId() == "":
		return nil, fmt.Errorf("%w: it has no header", ErrInvalid)
	case r.Header.GetFormat() != format:
		return nil, fmt.Errorf("%w: it has format %d, and this version reads format %d; upgrade Firebreak", ErrInvalid, r.Header.GetFormat(), format)
	}
	return r, nil
}

func (r *Reader) fill(data []byte) error {
	_, err := io.ReadFull(r.from, data)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: it is cut short", ErrInvalid)
	}
	r.sum.Write(data)
	return err
}

func (r *Reader) read() (*meshv1.BackupPiece, error) {
	var length [4]byte
	if err := r.fill(length[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(length[:])
	if size > maxPiece {
		return nil, fmt.Errorf("%w: a piece has %d bytes, and the limit is %d", ErrInvalid, size, maxPiece)
	}
	data, piece := make([]byte, size), &meshv1.BackupPiece{}
	if err := r.fill(data); err != nil {
		return nil, err
	}
	if err := proto.Unmarshal(data, piece); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return piece, nil
}

// Pieces yields the records and the parts of the dumps. It ends with an error unless the contents are whole,
// so nothing that it has yielded can be relied on before it has ended.
func (r *Reader) Pieces() iter.Seq2[*meshv1.BackupPiece, error] {
	return func(yield func(*meshv1.BackupPiece, error) bool) {
		for {
			sum := r.sum.Sum(nil)
			piece, err := r.read()
			switch piece.GetPiece().(type) {
			case *meshv1.BackupPiece_Record, *meshv1.BackupPiece_Monitor, *meshv1.BackupPiece_Listener:
				if yield(piece, nil) {
					continue
				}
			case *meshv1.BackupPiece_Sha256:
				if err := r.end(sum, piece.GetSha256()); err != nil {
					yield(nil, err)
				}
			default:
				yield(nil, cmp.Or(err, fmt.Errorf("%w: it has a piece that this version does not know", ErrInvalid)))
			}
			return
		}
	}
}

func (r *Reader) end(found, written []byte) error {
	if !bytes.Equal(found, written) {
		return fmt.Errorf("%w: it does not match its hash", ErrInvalid)
	}
	switch _, err := io.ReadFull(r.from, make([]byte, 1)); {
	case err == nil:
		return fmt.Errorf("%w: something follows its end", ErrInvalid)
	case !errors.Is(err, io.EOF):
		return err
	}
	return nil
}

// Check reads all of a backup's contents, and returns their header if they are whole.
func Check(contents io.Reader) (*meshv1.BackupHeader, error) {
	r, err := NewReader(contents)
	if err != nil {
		return nil, err
	}
	for _, err := range r.Pieces() {
		if err != nil {
			return nil, err
		}
	}
	return r.Header, nil
}

// A Sender is a writer to a stream of messages. Each has at most PartSize, in a slice of its own.
type Sender func([]byte) error

func (send Sender) Write(data []byte) (written int, err error) {
	for part := range slices.Chunk(data, PartSize) {
		if err := send(bytes.Clone(part)); err != nil {
			return written, err
		}
		written += len(part)
	}
	return written, nil
}

type receiver[T interface{ GetData() []byte }] struct {
	next   func() (T, error)
	unread []byte
}

// Receiver returns a reader of the data in a stream of messages.
func Receiver[T interface{ GetData() []byte }](next func() (T, error)) io.Reader {
	return &receiver[T]{next: next}
}

func (r *receiver[T]) Read(into []byte) (int, error) {
	for len(r.unread) == 0 {
		message, err := r.next()
		if err != nil {
			return 0, err
		}
		r.unread = message.GetData()
	}
	n := copy(into, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}
