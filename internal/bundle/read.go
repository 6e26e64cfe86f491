package bundle

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// These are above anything that a monitor takes in.
const (
	maxHeaderLine = 4 << 10
	maxLine       = 24 << 20
	maxEventData  = 64 << 20
	// maxFields is a word, a log, an id, a leaf and its path to the root.
	maxFields = 4 + 64
)

// A Fault is the first thing that is wrong with a bundle.
type Fault struct {
	// Record is the first bad one. It is zero if the fault is in the header, or after the last.
	Record Ref
	Line   int64
	Reason string
}

func (f *Fault) Error() string {
	if f.Record.ID == 0 {
		return fmt.Sprintf("line %d: %s", f.Line, f.Reason)
	}
	return fmt.Sprintf("the first bad record is %s, at line %d: %s", f.Record, f.Line, f.Reason)
}

// A Record is an event that has been checked, with the data of its bodies.
type Record struct {
	*firebreakv1.Event
	// Late means that it is from the late log, whose ids start again at 1.
	Late bool
}

// Ref names it.
func (r Record) Ref() Ref { return Ref{r.Late, r.GetId()} }

// A Reader checks a bundle as it reads it.
type Reader struct {
	// These are from its header, which has been checked.
	Tenant, Engagement string
	Key                string
	Exported           time.Time
	Log, Late          Head
	// These are of the records so far: whether the last of the log seals it, and how many bodies are absent.
	Sealed  bool
	Removed uint64

	in     *bufio.Reader
	buffer []byte
	line   int64
	at     Ref
	// cover is the redaction that was read last, and coverRef its place.
	cover    *firebreakv1.Event
	coverRef Ref
}

// Open reads a bundle's header, and checks it against public keys, a line each. One of them must be the bundle's, or
// have handed over to it. With none it uses the bundle's own, which proves only that the file agrees with itself.
func Open(from io.Reader, trusted string) (*Reader, error) {
	r := &Reader{in: bufio.NewReaderSize(from, 64<<10)}
	if start, err := r.in.Peek(len(magic) + 1); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if string(start) != magic+" " {
		return nil, &Fault{Line: 1, Reason: "this is not a bundle; `firebreak evidence export` makes one"}
	}
	var signed []byte
	var handovers []Handover
	values := map[string]string{}
	for _, word := range []string{magic, "key", "exported", "checkpoint", "late-checkpoint", "signature"} {
		fields, err := r.next(maxHeaderLine)
		for err == nil && word == "exported" && values[magic] == format && len(fields) == 4 && string(fields[0]) == "handover" {
			if len(handovers) == MaxHandovers {
				return nil, r.fault("it has more than %d hand-overs", MaxHandovers)
			}
			signature, _ := decode(fields[3])
			signed, handovers = append(signed, r.buffer...), append(handovers, Handover{string(fields[1]), string(fields[2]), signature})
			fields, err = r.next(maxHeaderLine)
		}
		switch {
		case err != nil:
			return nil, err
		case len(fields) != 2 || string(fields[0]) != word:
			return nil, r.fault("the header has no %s here", word)
		case word == magic && string(fields[1]) != format && string(fields[1]) != plainFormat:
			return nil, r.fault("it has format %.20q, and this version reads up to format %s; upgrade Firebreak", fields[1], format)
		case word != "signature":
			signed = fmt.Appendf(signed, "%s %s\n", fields[0], fields[1])
		}
		values[word] = string(fields[1])
	}
	r.Key = values["key"]
	keys, verifiers, err := Lineage(r.Key, handovers)
	if err != nil {
		return nil, &Fault{Line: 2, Reason: err.Error()}
	}
	if trusted != "" && !slices.ContainsFunc(strings.Fields(trusted), func(key string) bool { return slices.Contains(keys, key) }) {
		return nil, &Fault{Line: 2, Reason: fmt.Sprintf("it is not signed by the key that was given, but names the key %.200s", r.Key)}
	}
	if signature, ok := decode([]byte(values["signature"])); !ok || !verifiers[0].Verify(signed, signature) {
		return nil, r.fault("the header does not match its signature")
	}
	if err := r.readHeader(values, note.VerifierList(verifiers...)); err != nil {
		return nil, r.fault("the header is signed, but %v", err)
	}
	return r, nil
}

func (r *Reader) readHeader(values map[string]string, verifiers note.Verifiers) (err error) {
	for word, head := range map[string]*Head{"checkpoint": &r.Log, "late-checkpoint": &r.Late} {
		text, _ := decode([]byte(values[word]))
		checkpoint, err := note.Open(text, verifiers)
		if err == nil {
			*head, err = ParseHead(checkpoint.Text)
		}
		if err != nil {
			return fmt.Errorf("its %s is bad: %w", word, err)
		}
	}
	parts := strings.Split(r.Log.Name, "/")
	if len(parts) != 3 || parts[0] != "firebreak" || r.Late.Name != r.Log.Name+"/late" {
		return errors.New("its checkpoints are not those of one engagement")
	}
	r.Tenant, r.Engagement = parts[1], parts[2]
	if r.Exported, err = time.Parse(time.RFC3339, values["exported"]); err != nil {
		return errors.New("its time cannot be read")
	}
	return nil
}

// Records yields the log and then the late log, each record once it has been checked. The bundle is good
// only if that ends with no error. What is wrong with it is a *Fault.
func (r *Reader) Records() iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for i, head := range []Head{r.Log, r.Late} {
			for rest := walkOf(head); len(rest) > 0; {
				record, err := r.record(i == 1, &rest)
				if !yield(record, err) || err != nil {
					return
				}
			}
		}
		if _, err := r.in.Peek(1); err == nil {
			yield(Record{}, &Fault{Line: r.line + 1, Reason: "there is more after the last record that its checkpoints have"})
		} else if !errors.Is(err, io.EOF) {
			yield(Record{}, err)
		}
	}
}

// Verify reads the rest, for its errors alone.
func (r *Reader) Verify() error {
	for _, err := range r.Records() {
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *Reader) fault(format string, args ...any) error {
	return &Fault{r.at, r.line, fmt.Sprintf(format, args...)}
}

// next returns the fields of a line, which are valid until it is called again.
func (r *Reader) next(limit int) ([][]byte, error) {
	r.buffer, r.line = r.buffer[:0], r.line+1
	for {
		piece, err := r.in.ReadSlice('\n')
		switch r.buffer = append(r.buffer, piece...); {
		case len(r.buffer) > limit:
			return nil, r.fault("the line is longer than %d bytes", limit)
		case err == nil && bytes.HasSuffix(r.buffer, []byte("\r\n")):
			return nil, r.fault("the line ends with a carriage return; was the file copied as text?")
		case err == nil:
			return bytes.SplitN(r.buffer[:len(r.buffer)-1], []byte(" "), maxFields+1), nil
		case errors.Is(err, io.EOF):
			return nil, r.fault("the file is cut short")
		case !errors.Is(err, bufio.ErrBufferFull):
			return nil, err
		}
	}
}

// decode takes only the one spelling of some bytes. Even when strict, the library skips carriage returns.
func decode(field []byte) ([]byte, bool) {
	data, err := base64.StdEncoding.Strict().AppendDecode(nil, field)
	return data, err == nil && base64.StdEncoding.EncodedLen(len(data)) == len(field)
}

func decodeProof(fields [][]byte) (leaf []byte, hashes []tlog.Hash, ok bool) {
	leaf, ok = decode(fields[0])
	for _, field := range fields[1:] {
		hash, good := decode(field)
		if !good || len(hash) != tlog.HashSize {
			return nil, nil, false
		}
		hashes = append(hashes, tlog.Hash(hash))
	}
	return leaf, hashes, ok
}

func (r *Reader) record(late bool, rest *walk) (Record, error) {
	whole, halves := rest.step()
	r.at = Ref{late, uint64(whole.lo) + 1}
	fields, err := r.next(maxLine)
	if err != nil {
		return Record{}, err
	}
	if len(fields) < 3 || string(fields[0]) != logWords[late] || string(fields[1]) != strconv.FormatUint(r.at.ID, 10) {
		return Record{}, r.fault("it is missing or out of order; in its place is %.20q", r.buffer[:min(len(r.buffer), 20)])
	}
	leaf, hashes, ok := decodeProof(fields[2:])
	if !ok || len(hashes) != len(halves) {
		return Record{}, r.fault("it is malformed")
	}
	hash := tlog.RecordHash(leaf)
	for i, half := range hashes {
		hash, halves[len(halves)-1-i].hash = tlog.NodeHash(hash, half), half
	}
	if hash != whole.hash {
		return Record{}, r.fault("it is not what the checkpoint signs")
	}
	record := Record{&firebreakv1.Event{}, late}
	if err := proto.Unmarshal(leaf, record.Event); err != nil || record.GetId() != r.at.ID {
		return Record{}, r.fault("it is signed, but is not the event of that number")
	}
	size := 0
	for _, body := range record.GetBodies() {
		if err := r.body(record, body); err != nil {
			return Record{}, err
		}
		if size += len(body.GetData()); size > maxEventData {
			return Record{}, r.fault("its bodies have more than %d bytes", maxEventData)
		}
	}
	if start, _ := r.in.Peek(len("removed")); bytes.HasPrefix(start, []byte("body ")) || string(start) == "removed" {
		r.line++
		return Record{}, r.fault("it has a body too many")
	}
	if !late {
		r.Sealed = Seals(record.Event)
	}
	return record, nil
}

func (r *Reader) body(of Record, body *firebreakv1.Body) error {
	fields, err := r.next(maxLine)
	if err != nil {
		return err
	}
	body.Data, body.Removed = nil, string(fields[0]) == "removed"
	if body.GetRemoved() {
		if len(fields) > 1 && !r.readCover(fields[1:]) {
			return r.fault("its body %.80q is absent, under a redaction that the checkpoints do not sign", body.GetName())
		}
		if r.Removed++; !covers(r.cover, of, body) {
			return r.fault("its body %.80q is absent, and no redaction covers it", body.GetName())
		}
		return nil
	}
	if len(fields) != 2 || string(fields[0]) != "body" {
		return r.fault("its body %.80q is missing", body.GetName())
	}
	data, ok := decode(fields[1])
	if sum := sha256.Sum256(data); !ok || hex.EncodeToString(sum[:]) != body.GetDataSha256() {
		return r.fault("its body %.80q does not match its hash", body.GetName())
	}
	body.Data = data
	return nil
}

// readCover takes a copy of a later record, with the proof that it is in its log.
func (r *Reader) readCover(fields [][]byte) bool {
	if len(fields) < 3 {
		return false
	}
	id, _ := strconv.ParseUint(string(fields[1]), 10, 63)
	ref, head := Ref{string(fields[0]) == logWords[true], id}, r.Log
	if ref.Late {
		head = r.Late
	}
	leaf, proof, ok := decodeProof(fields[2:])
	if !ok || string(fields[0]) != logWords[ref.Late] || string(fields[1]) != strconv.FormatUint(id, 10) || ref == r.coverRef ||
		tlog.CheckRecord(proof, head.Size, head.Root, int64(id)-1, tlog.RecordHash(leaf)) != nil {
		return false
	}
	r.cover, r.coverRef = &firebreakv1.Event{}, ref
	return proto.Unmarshal(leaf, r.cover) == nil
}
