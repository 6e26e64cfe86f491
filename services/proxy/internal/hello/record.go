package hello

import (
	"encoding/binary"
	"errors"
)

const (
	recordHeader  = 5
	messageHeader = 4
	maxRecord     = 16 << 10

	recordAlert     = 21
	recordHandshake = 22
	clientHello     = 1
	majorVersion    = 3
)

// Starts reports whether a stream's first bytes open a TLS handshake record or an SSLv2-style hello.
// sure is false while more bytes are needed, and six are always enough.
//
// It also says yes to what only a forgiving server, such as Go's, goes on from: a record with an odd
// version, or a warning before the hello. Parse refuses those. Otherwise they would pass as opaque.
func Starts(b []byte) (yes, sure bool) {
	// need takes a byte that has not come to be right, so that a wrong one decides at once.
	whole := true
	need := func(i int, low, high byte) bool {
		if i >= len(b) {
			whole = false
			return true
		}
		return b[i] >= low && b[i] <= high
	}
	switch {
	case len(b) == 0:
		return false, false
	case b[0] == recordHandshake:
		yes = need(1, majorVersion, majorVersion) || (need(1, 0, 15) && need(5, clientHello, clientHello))
	case b[0] == recordAlert:
		yes = need(1, 0, 15) && need(3, 0, 0) && need(4, 2, 2)
	case b[0] >= 0x80:
		// ONC RPC starts in the same way, but with a length of 0 in these two bytes.
		yes = (b[0] > 0x80 || need(1, 9, 255)) && need(2, clientHello, clientHello) &&
			(need(3, majorVersion, majorVersion) || (need(3, 0, 0) && need(4, 2, 2)))
	}
	return yes && whole, !yes || whole
}

var errLong = errors.New("the ClientHello is longer than 64 KiB")

// gather joins the records at the start of b into one message, and returns that without its header.
func gather(b []byte) (message []byte, n int, err error) {
	switch yes, sure := Starts(b); {
	case !sure:
		return nil, 0, ErrShort
	case !yes:
		return nil, 0, errors.New("the stream is not TLS")
	case b[0] >= 0x80:
		return nil, 0, errors.New("the hello is in the style of SSLv2")
	}
	for {
		record := b[n:]
		switch {
		case n+recordHeader >= MaxBytes:
			return nil, 0, errLong
		case len(record) < recordHeader:
			return nil, 0, ErrShort
		case record[0] != recordHandshake || record[1] != majorVersion:
			return nil, 0, errors.New("another kind of record comes before the ClientHello's end")
		}
		length := int(binary.BigEndian.Uint16(record[3:]))
		switch n += recordHeader + length; {
		case length == 0 || length > maxRecord:
			return nil, 0, errors.New("a record of the ClientHello is empty, or longer than 16 KiB")
		case n > MaxBytes:
			return nil, 0, errLong
		case n > len(b):
			return nil, 0, ErrShort
		}
		if message = append(message, record[recordHeader:recordHeader+length]...); message[0] != clientHello {
			return nil, 0, errors.New("the handshake does not start with a ClientHello")
		}
		if len(message) < messageHeader {
			continue
		}
		switch size := messageHeader + int(binary.BigEndian.Uint32(message)&0xffffff); {
		case size > MaxBytes:
			return nil, 0, errLong
		case size < len(message):
			return nil, 0, errors.New("bytes follow the ClientHello in its record")
		case size == len(message):
			return message[messageHeader:], n, nil
		}
	}
}
