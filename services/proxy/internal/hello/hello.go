// Package hello reads how a client opens TLS or QUIC, without answering it.
//
// The same bytes may be passed on to a server, so whatever a server could read differently is an error.
package hello

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/crypto/cryptobyte"
)

// A Hello is what a ClientHello says in the clear.
type Hello struct {
	// ServerName is printable ASCII, as it was sent, or "".
	ServerName string
	// Protocols are those that ALPN offers.
	Protocols []string
	// ECH means that another name may be encrypted inside, by ECH or the older ESNI. Browsers also
	// send that extension as a decoy, and only the server can tell which it is.
	ECH bool
	// MaxVersion is the newest that it offers, GREASE values aside.
	MaxVersion uint16
}

// ErrShort means that more bytes are needed.
var ErrShort = errors.New("the ClientHello is not complete")

// MaxBytes bounds the records that hold a hello. Given that many, Parse never returns ErrShort.
const MaxBytes = 64 << 10

const (
	extensionServerName = 0
	extensionALPN       = 16
	extensionVersions   = 43
	extensionFirstECH   = 0xfe08 // Each draft had a number of its own.
	extensionECH        = 0xfe0d
	extensionESNI       = 0xffce
)

// Parse reads the hello at the start of a stream. n is the length of the records that hold it.
func Parse(b []byte) (h Hello, n int, err error) {
	message, n, err := gather(b)
	if err == nil {
		err = h.read(message)
	}
	if err != nil {
		return Hello{}, 0, err
	}
	return h, n, nil
}

var errMalformed = errors.New("the ClientHello is malformed")

func (h *Hello) read(message cryptobyte.String) error {
	const random = 32
	var session, suites, compressions, extensions cryptobyte.String
	if !message.ReadUint16(&h.MaxVersion) || !message.Skip(random) || !message.ReadUint8LengthPrefixed(&session) ||
		!message.ReadUint16LengthPrefixed(&suites) || len(suites)%2 != 0 || !message.ReadUint8LengthPrefixed(&compressions) {
		return errMalformed
	}
	if !message.Empty() && !message.ReadUint16LengthPrefixed(&extensions) {
		return errMalformed
	}
	if !message.Empty() {
		return errors.New("bytes follow the ClientHello's extensions")
	}
	seen := map[uint16]bool{}
	for !extensions.Empty() {
		var kind uint16
		var data cryptobyte.String
		if !extensions.ReadUint16(&kind) || !extensions.ReadUint16LengthPrefixed(&data) {
			return errMalformed
		}
		if seen[kind] {
			return fmt.Errorf("the ClientHello repeats extension %d", kind)
		}
		seen[kind] = true
		var err error
		switch {
		case kind == extensionServerName:
			err = h.readServerName(data)
		case kind == extensionALPN:
			err = h.readProtocols(data)
		case kind == extensionVersions:
			err = h.readVersions(data)
		case kind == extensionESNI || (kind >= extensionFirstECH && kind <= extensionECH):
			h.ECH = true
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (h *Hello) readServerName(data cryptobyte.String) error {
	const hostName, maxName = 0, 255
	var list, name cryptobyte.String
	var kind uint8
	if !data.ReadUint16LengthPrefixed(&list) || !data.Empty() || !list.ReadUint8(&kind) || !list.ReadUint16LengthPrefixed(&name) {
		return errors.New("the ClientHello's server name is malformed")
	}
	if !list.Empty() {
		return errors.New("the ClientHello has several server names")
	}
	// A server in C would stop at a zero byte.
	if kind != hostName || name.Empty() || len(name) > maxName || slices.ContainsFunc(name, func(c byte) bool { return c <= ' ' || c > '~' }) {
		return errors.New("the ClientHello's server name is not a host name")
	}
	h.ServerName = string(name)
	return nil
}

var errProtocols = errors.New("the ClientHello's list of protocols is malformed")

func (h *Hello) readProtocols(data cryptobyte.String) error {
	var list, protocol cryptobyte.String
	if !data.ReadUint16LengthPrefixed(&list) || !data.Empty() || list.Empty() {
		return errProtocols
	}
	for !list.Empty() {
		if !list.ReadUint8LengthPrefixed(&protocol) || protocol.Empty() {
			return errProtocols
		}
		h.Protocols = append(h.Protocols, string(protocol))
	}
	return nil
}

func (h *Hello) readVersions(data cryptobyte.String) error {
	var list cryptobyte.String
	if !data.ReadUint8LengthPrefixed(&list) || !data.Empty() || list.Empty() || len(list)%2 != 0 {
		return errors.New("the ClientHello's list of versions is malformed")
	}
	h.MaxVersion = 0
	for version := uint16(0); list.ReadUint16(&version); {
		if grease := version&0x0f0f == 0x0a0a && version>>8 == version&0xff; !grease {
			h.MaxVersion = max(h.MaxVersion, version)
		}
	}
	return nil
}
