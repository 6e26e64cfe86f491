package hello

import "golang.org/x/crypto/cryptobyte"

// IsQUIC reports whether a datagram is a long-header packet that could open a QUIC connection, in any
// version.
func IsQUIC(datagram []byte) bool {
	const longHeader, minOpening = 0x80, 1200
	const version1, version2, drafts = 1, 0x6b3343cf, 0xff0000
	var first uint8
	var version uint32
	var id cryptobyte.String
	// These fields are all that RFC 8999 fixes. Version 0 is a server's answer.
	packet := cryptobyte.String(datagram)
	if !packet.ReadUint8(&first) || first&longHeader == 0 || !packet.ReadUint32(&version) || version == 0 {
		return false
	}
	// Many DNS and NTP queries look the same so far, but a client must pad its first datagram. In the
	// known versions, do not count on the server to insist.
	return len(datagram) >= minOpening ||
		((version == version1 || version == version2 || version>>8 == drafts) && packet.ReadUint8LengthPrefixed(&id) && packet.ReadUint8LengthPrefixed(&id))
}
