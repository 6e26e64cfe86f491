package hello_test

import (
	"bytes"
	"crypto/ecdh"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/hello"
)

// tape is a connection that plays some bytes and keeps what is written.
type tape struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (c *tape) Read(p []byte) (int, error)  { return c.in.Read(p) }
func (c *tape) Write(p []byte) (int, error) { return c.out.Write(p) }

// sentBy returns the hello of crypto/tls's client.
func sentBy(t testing.TB, config *tls.Config) []byte {
	t.Helper()
	config.InsecureSkipVerify = config.ServerName == ""
	c := &tape{in: strings.NewReader("")}
	if err := tls.Client(c, config).Handshake(); !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return c.out.Bytes()
}

// readByServer returns what crypto/tls's server makes of a stream, or nil.
func readByServer(stream []byte) (info *tls.ClientHelloInfo) {
	_ = tls.Server(&tape{in: bytes.NewReader(stream)}, &tls.Config{GetConfigForClient: func(i *tls.ClientHelloInfo) (*tls.Config, error) {
		info = i
		return nil, io.EOF
	}}).Handshake()
	return info
}

func u16(n int) string { return string([]byte{byte(n >> 8), byte(n)}) }

func with8(text string) string  { return string([]byte{byte(len(text))}) + text }
func with16(text string) string { return u16(len(text)) + text }

func extension(kind int, data string) string { return u16(kind) + with16(data) }

func serverName(names ...string) string {
	list := ""
	for _, name := range names {
		list += "\x00" + with16(name)
	}
	return extension(0, with16(list))
}

// message makes a TLS 1.2 ClientHello that ends with tail.
func message(tail string) string {
	return "\x01\x00" + with16("\x03\x03"+strings.Repeat("r", 32)+with8("")+with16("\xc0\x2f")+with8("\x00")+tail)
}

func records(message string, size int) (stream []byte) {
	for part := range slices.Chunk([]byte(message), size) {
		stream = append(stream, "\x16\x03\x01"+with16(string(part))...)
	}
	return stream
}

func made(extensions ...string) []byte {
	return records(message(with16(strings.Join(extensions, ""))), 16<<10)
}

func echConfig(t testing.TB, publicName string) []byte {
	key, err := ecdh.X25519().GenerateKey(nil)
	testenv.Check(t, err)
	return []byte(with16(extension(0xfe0d, "\x01\x00\x20"+with16(string(key.PublicKey().Bytes()))+with16("\x00\x01\x00\x01")+"\x20"+with8(publicName)+with16(""))))
}

type sample struct {
	stream []byte
	want   hello.Hello
}

func samples(t testing.TB) map[string]sample {
	const name = "app.shop.test"
	both := []string{"h2", "http/1.1"}
	return map[string]sample{
		"TLS 1.3": {sentBy(t, &tls.Config{ServerName: name, NextProtos: both}), hello.Hello{ServerName: name, Protocols: both, MaxVersion: tls.VersionTLS13}},
		"TLS 1.2": {sentBy(t, &tls.Config{ServerName: "APP.shop.test", MaxVersion: tls.VersionTLS12}), hello.Hello{ServerName: "APP.shop.test", MaxVersion: tls.VersionTLS12}},
		"TLS 1.0": {sentBy(t, &tls.Config{MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS10}), hello.Hello{MaxVersion: tls.VersionTLS10}},
		"ECH": {
			sentBy(t, &tls.Config{ServerName: "hidden.test", EncryptedClientHelloConfigList: echConfig(t, name)}),
			hello.Hello{ServerName: name, ECH: true, MaxVersion: tls.VersionTLS13},
		},
		"ESNI":          {made(extension(0xffce, "x")), hello.Hello{ECH: true, MaxVersion: tls.VersionTLS12}},
		"a draft ECH":   {made(extension(0xfe09, "x")), hello.Hello{ECH: true, MaxVersion: tls.VersionTLS12}},
		"no extensions": {records(message(""), 100), hello.Hello{MaxVersion: tls.VersionTLS12}},
		"GREASE": {
			made(extension(0x1a1a, ""), serverName(name), extension(43, with8("\xfa\xfa\x03\x04\x03\x03"))),
			hello.Hello{ServerName: name, MaxVersion: tls.VersionTLS13},
		},
	}
}

func TestAHelloReadsTheSameInAnyRecords(t *testing.T) {
	for name, s := range samples(t) {
		for _, size := range []int{1, 2, 3, 4, 5, 100, 16 << 10} {
			stream := records(string(s.stream[5:]), size)
			got, n, err := hello.Parse(append(slices.Clone(stream), "\x17\x03\x03\x00\x01x"...))
			if err != nil || n != len(stream) || !reflect.DeepEqual(got, s.want) {
				t.Errorf("%s, in records of %d: %+v, %d of %d bytes, %v", name, size, got, n, len(stream), err)
			}
			for cut := 0; cut < len(stream); cut += 1 + len(stream)/500 {
				if _, _, err := hello.Parse(stream[:cut]); !errors.Is(err, hello.ErrShort) {
					t.Fatalf("%s, cut at %d: %v", name, cut, err)
				}
			}
		}
	}
}

func refused() map[string][][]byte {
	good, whole := made(serverName("a.test")), message(with16(serverName("a.test")))
	return map[string][][]byte{
		"repeats extension":    {made(serverName("a.test"), serverName("b.test")), made(extension(99, ""), extension(99, ""))},
		"several server names": {made(serverName("a.test", "b.test")), made(extension(0, with16("\x00"+with16("a.test")+"\x01"+with16("b.test"))))},
		"not a host name": {
			made(serverName("")), made(serverName("b.test\x00.a.test")), made(serverName("a.test ")), made(serverName("ａ.test")),
			made(serverName(strings.Repeat("a", 256))), made(extension(0, with16("\x01"+with16("a.test")))),
		},
		"server name is malformed": {made(extension(0, "")), made(extension(0, with16("\x00"+with16("a.test"))+"x"))},
		"protocols":                {made(extension(16, with16(""))), made(extension(16, with16(with8("")))), made(extension(16, with16(with8("h2"))+"x"))},
		"versions":                 {made(extension(43, with8(""))), made(extension(43, with8("\x03"))), made(extension(43, with8("\x03\x04")+"x"))},
		"is malformed":             {made("\x00"), records(message("\x00"), 100), records("\x01\x00\x00\x00", 100)},
		"follow the ClientHello's": {records(message(with16("")+serverName("b.test")), 100)},
		"in its record":            {records(whole+"\x01", 100), records(whole+whole, 1000)},
		"SSLv2":                    {[]byte("\x80\x1f\x01\x03\x01\x00\x06\x00\x00\x00\x10")},
		"another kind of record": {
			slices.Concat([]byte("\x15\x03\x01\x00\x02\x01\x5a"), good), slices.Concat([]byte("\x16\x00\x00"), good[3:]),
			slices.Concat(records(whole[:9], 9), []byte("\x17\x03\x01\x00\x01x"), records(whole[9:], 100)),
		},
		"is empty, or longer": {slices.Concat([]byte("\x16\x03\x01\x00\x00"), good), []byte("\x16\x03\x01\x40\x01")},
		"does not start with": {records("\x02"+whole[1:], 100)},
		"longer than 64 KiB":  {records("\x01\x01\x00\x00", 100), records(message(with16(extension(21, strings.Repeat("\x00", 20000)))), 1)[:hello.MaxBytes]},
		"not TLS":             {[]byte("GET / HTTP/1.1\r\n")},
	}
}

func TestWhatHasTwoReadingsIsRefused(t *testing.T) {
	for why, streams := range refused() {
		for i, stream := range streams {
			if h, _, err := hello.Parse(stream); err == nil || !strings.Contains(err.Error(), why) {
				t.Errorf("case %d of %q: %+v, %v", i, why, h, err)
			}
		}
	}
}

func TestStarts(t *testing.T) {
	for want, streams := range map[[2]bool][]string{
		{true, true}:   {"\x16\x03", "\x16\x00\x00\x00\x40\x01", "\x15\x03\x03\x00\x02", "\x80\x2e\x01\x03", "\x80\x2e\x01\x00\x02"},
		{false, false}: {"", "\x16", "\x16\x00\x00\x00\x40", "\x15\x03", "\x80", "\x80\x2e\x01"},
		{false, true}:  {"G", "SSH-2.0", "\x16\x20", "\x16\x00\x00\x00\x07\x00", "\x15\x00\x00\x00\x00", "\x80\x00", "\x80\x00\x01\x03", "\xff\xfb\x01\xff"},
	} {
		for _, stream := range streams {
			if yes, sure := hello.Starts([]byte(stream)); [2]bool{yes, sure} != want {
				t.Errorf("Starts(%q) = %v, %v", stream, yes, sure)
			}
		}
	}
}

func TestIsQUIC(t *testing.T) {
	const ids = "\x08destinat\x00"
	padding := strings.Repeat("\x00", 1200)
	for name, c := range map[string]struct {
		datagram string
		want     bool
	}{
		"version 1":             {"\xc0\x00\x00\x00\x01" + ids + padding, true},
		"version 1, not padded": {"\xc0\x00\x00\x00\x01" + ids, true},
		"version 2":             {"\xd0\x6b\x33\x43\xcf" + ids, true},
		"a draft":               {"\xc0\xff\x00\x00\x1d" + ids, true},
		"an unknown version":    {"\xc0\x1a\x2a\x3a\x4a" + ids + padding, true},
		"Google's":              {"\xc3Q046\x50destinat" + padding, true},
		"a greased fixed bit":   {"\x80\x00\x00\x00\x01" + ids + padding, true},
		"a short header":        {"\x40\x00\x00\x00\x01" + ids + padding, false},
		"version negotiation":   {"\xc0\x00\x00\x00\x00" + ids + padding, false},
		"a cut header":          {"\xc0\x00\x00\x00\x01\x08dest", false},
		"DNS":                   {"\xab\xcd\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x04shop\x04test\x00\x00\x01\x00\x01", false},
		"NTP":                   {"\xe3\x00\x04\xfa\x00\x01" + padding[:42], false},
		"RTP":                   {"\x80\x60\x12\x34\x00" + ids + padding, false},
		"nothing":               {"", false},
	} {
		if hello.IsQUIC([]byte(c.datagram)) != c.want {
			t.Errorf("%s: want %v", name, c.want)
		}
	}
	random, datagram, taken := rand.NewChaCha8([32]byte{}), make([]byte, 1400), 0
	for range 10_000 {
		if _, _ = random.Read(datagram); hello.IsQUIC(datagram) {
			taken++
		}
	}
	if taken > 30 {
		t.Errorf("%d of 10,000 random datagrams were taken for QUIC", taken)
	}
}

// check holds a stream against crypto/tls and against its own start, and reports whether both readers took it.
func check(t *testing.T, stream []byte, cut int) bool {
	before := slices.Clone(stream)
	h, n, err := hello.Parse(stream)
	yes, sure := hello.Starts(stream)
	if !bytes.Equal(stream, before) {
		t.Fatal("the bytes were changed")
	}
	if (!sure && len(stream) >= 6) || (errors.Is(err, hello.ErrShort) && len(stream) >= hello.MaxBytes) || n > min(len(stream), hello.MaxBytes) {
		t.Fatalf("%q: sure %v, %d bytes, %v", stream, sure, n, err)
	}
	start := stream[:cut%(len(stream)+1)]
	if early, sure := hello.Starts(start); sure && early != yes {
		t.Fatalf("%q starts differently from its first %d bytes", stream, len(start))
	}
	early, earlyN, earlyErr := hello.Parse(start)
	if short := errors.Is(earlyErr, hello.ErrShort); (short && err == nil && len(start) >= n) ||
		(!short && (earlyN != n || !reflect.DeepEqual(early, h) || !reflect.DeepEqual(earlyErr, err))) {
		t.Fatalf("%q is %+v, %v, but its first %d bytes are %+v, %v", stream, h, err, len(start), early, earlyErr)
	}

	info := readByServer(stream)
	if info != nil && !yes {
		t.Fatalf("%q would pass as opaque, but is a hello for %q", stream, info.ServerName)
	}
	if info == nil || err != nil {
		return false
	}
	if h.ServerName != info.ServerName || !slices.Equal(h.Protocols, info.SupportedProtos) || (slices.Contains(info.Extensions, 0xfe0d) && !h.ECH) {
		t.Fatalf("%q is %+v, but to crypto/tls %+v", stream, h, info)
	}
	return true
}

func TestDamagedHellosReadAsCryptoTLSReadsThem(t *testing.T) {
	for name, s := range samples(t) {
		random := rand.New(rand.NewPCG(1, uint64(len(name))))
		both, total := 0, testenv.Size(1000, 50000)
		for range total {
			stream := records(string(s.stream[5:]), 1+random.IntN(2000))
			for range 1 + random.IntN(3) {
				stream[random.IntN(min(len(stream), 200))] ^= 1 << random.IntN(8)
			}
			if check(t, stream, random.IntN(len(stream))) {
				both++
			}
		}
		if both < total/10 || both == total {
			t.Errorf("%s: both took %d of %d", name, both, total)
		}
	}
}

func FuzzAHelloHasOneReading(f *testing.F) {
	for _, s := range samples(f) {
		f.Add(s.stream, uint16(40))
		f.Add(records(string(s.stream[5:]), 30), uint16(3))
	}
	for _, streams := range refused() {
		for _, stream := range streams {
			f.Add(stream[:min(len(stream), 2000)], uint16(5))
		}
	}
	f.Fuzz(func(t *testing.T, stream []byte, cut uint16) {
		check(t, stream, int(cut))
		// In one record and with its length made right, so that changes reach the fields.
		if len(stream) > 9 && len(stream) < 16<<10 {
			check(t, records("\x01\x00"+with16(string(stream[9:])), 16<<10), int(cut))
		}
		if hello.IsQUIC(stream) && stream[0] < 0x80 {
			t.Fatal("a short header opens nothing")
		}
	})
}
