package scrub

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

const (
	prefixSize = 5
	compressed = 0x01
	// knownFlags has those by which gRPC-Web and Connect mark their trailers, too.
	knownFlags = compressed | 0x02 | 0x80
)

var errTooLarge = fmt.Errorf("a compressed message is over %d MiB, so it cannot be checked for secrets", maxMessage>>20)

// messages scrubs gRPC, holding nothing back at the end of a message. One that was compressed goes on
// without that, which each message is free to.
func (s *Scrubber) messages(src io.Reader, coding string) io.Reader {
	w, buffer, message := window{scrubber: s}, scratch{}, io.LimitedReader{R: src}
	framed := true
	return &pump{step: func(out *bytes.Buffer) error {
		if !framed {
			piece, err := buffer.read(src)
			w.pass(out, piece, errors.Is(err, io.EOF))
			return err
		}
		if message.N > 0 {
			piece, err := buffer.read(&message)
			w.pass(out, piece, message.N == 0 || errors.Is(err, io.EOF))
			return err
		}
		prefix := make([]byte, prefixSize)
		if n, err := io.ReadFull(src, prefix); err != nil {
			if errors.Is(err, io.ErrUnexpectedEOF) && n > 0 { // It was no gRPC. The next read tells how src ended.
				w.pass(out, prefix[:n], false)
				framed = false
				return nil
			}
			return err
		}
		message.N, framed = int64(binary.BigEndian.Uint32(prefix[1:])), prefix[0]&^knownFlags == 0
		if !framed || prefix[0]&compressed == 0 {
			w.pass(out, prefix, framed && message.N == 0)
			return nil
		}
		if decoders[coding] == nil {
			return s.unreadable("message encoding", coding)
		}
		plain, err := io.ReadAll(io.LimitReader(&decoder{src: &message, coding: coding}, maxMessage+1))
		if err != nil {
			return err
		} else if len(plain) > maxMessage {
			return errTooLarge
		}
		out.Write(binary.BigEndian.AppendUint32([]byte{prefix[0] &^ compressed}, uint32(len(plain))))
		out.Write(s.Bytes(plain))
		_, err = io.Copy(io.Discard, &message)
		return err
	}}
}
