package hello

import "golang.org/x/crypto/cryptobyte"

// IsQUIC reports whether a datagram is a long-header packet that could open a QUIC connection, in any
// version.
func IsQUIC(datagram []byte) bool {
	const longHeader, fixedBit, minOpening, minID, maxID = 0x80, 0x40, 1200, 8, 20
	var first uint8
	var version uint32
	var destination, source cryptobyte.String
	// These fields are all that RFC 8999 fixes. Version 0 is a server's answer.
	packet := cryptobyte.String(datagram)
	if !packet.ReadUint8(&first) || first&longHeader == 0 || !packet.ReadUint32(&version) || version == 0 ||
		!packet.ReadUint8LengthPrefixed(&destination) {
		return false
	}
	if isDeployed(version) {
		return true // Do not count on the server to insist on the rest.
	}
	// Half of all random datagrams get this far, and so do DNS, NTP and RTP. Ask for all that QUIC's clients do.
	return len(datagram) >= minOpening && first&fixedBit != 0 && len(destination) >= minID && len(destination) <= maxID &&
		packet.ReadUint8LengthPrefixed(&source) && len(source) <= maxID
}

func isDeployed(version uint32) bool {
	const one, two, drafts, meta = 1, 0x6b3343cf, 0xff0000, 0xfaceb0
	const google, googleTLS = 'Q'<<8 | '0', 'T'<<8 | '0'
	return version == one || version == two || version>>8 == drafts || version>>8 == meta || version>>16 == google || version>>16 == googleTLS
}
