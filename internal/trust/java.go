package trust

import (
	"crypto/sha1"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"hash"
)

// A keyStore writes Java's JKS in two parts, so that the long one can be written before the last
// certificate is known. Its password is the customary one, and guards nothing.
type keyStore struct{ sum hash.Hash }

// begin returns the start of a store, with the certificates of a PEM bundle.
func (k *keyStore) begin(bundle []byte) []byte {
	const magic, version = 0xfeedfeed, 2
	var entries []byte
	count := uint32(1)
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			entries = appendEntry(entries, fmt.Sprint("image-", count), block.Bytes)
			count++
		}
	}
	var store []byte
	for _, n := range []uint32{magic, version, count} {
		store = binary.BigEndian.AppendUint32(store, n)
	}
	store = append(store, entries...)

	k.sum = sha1.New()
	for _, c := range []byte("changeit") {
		k.sum.Write([]byte{0, c})
	}
	k.sum.Write([]byte("Mighty Aphrodite")) // The format's own salt.
	k.sum.Write(store)
	return store
}

// end returns the rest.
func (k *keyStore) end(der []byte) []byte {
	entry := appendEntry(nil, "firebreak", der)
	k.sum.Write(entry)
	return k.sum.Sum(entry)
}

func appendEntry(to []byte, alias string, der []byte) []byte {
	const trustedCertificate, date = 2, 0
	big := binary.BigEndian
	text := func(to []byte, s string) []byte { return append(big.AppendUint16(to, uint16(len(s))), s...) }
	to = text(big.AppendUint32(to, trustedCertificate), alias)
	to = text(big.AppendUint64(to, date), "X.509")
	return append(big.AppendUint32(to, uint32(len(der))), der...)
}
