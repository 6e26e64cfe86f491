package policy_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// A writer makes streams of requests. Each part is usually plain, so that one oddity is seldom
// hidden behind another.
type writer struct{ *rand.Rand }

func (w writer) pick(choices ...string) string { return choices[w.IntN(len(choices))] }

// seldom gives plain, but once in n one of the others.
func (w writer) seldom(n int, plain string, odd ...string) string {
	if w.IntN(n) > 0 {
		return plain
	}
	return w.pick(odd...)
}

func (w writer) stream() string {
	stream := w.seldom(12, "", "\r\n", "\n", "\r", "\r\n\r\n\r\n", " ", "\x00", "HELP\r\n", "\xef\xbb\xbf")
	for range 1 + w.IntN(3) {
		stream += w.request() + w.seldom(20, "", "\r\n", "\n", "0\r\n\r\n", "x")
	}
	if w.IntN(15) == 0 {
		at := w.IntN(len(stream))
		stream = stream[:at] + w.pick("", "\r", "\n", " ", "\t", "\x00", ":", ";", "0") + stream[at+w.IntN(2):]
	}
	return stream
}

func (w writer) end() string { return w.seldom(60, "\r\n", "\n", "\n", "\r", "\r\r\n", " \r\n") }

func (w writer) space() string { return w.seldom(60, " ", "  ", "\t", "\v", "") }

func (w writer) request() string {
	method := w.seldom(6, w.seldom(5, "GET", "HEAD", "OPTIONS"), "POST", "POST", "PUT", "DELETE", "PATCH", "TRACE", "get", "post", "GETX", "M-SEARCH", "CONNECT", "PRI", "G.T")
	version := w.seldom(20, " HTTP/1.1", " HTTP/1.0", " HTTP/1.0", " HTTP/1.2", " HTTP/1.01", " HTTP/2.0", " HTTP/0.9", " http/1.1", "  HTTP/1.1", "")
	fields := []string{"Host:" + w.space() + w.host()}
	if w.IntN(30) == 0 {
		fields = nil
	}
	if strings.HasSuffix(version, "1.0") {
		fields = append(fields, "Connection: keep-alive")
	}
	if w.IntN(6) == 0 {
		fields = append(fields, w.field())
	}
	body := ""
	if w.IntN(5) == 0 {
		var framing []string
		framing, body = w.body()
		fields = append(fields, framing...)
	}
	w.Shuffle(len(fields), func(i, j int) { fields[i], fields[j] = fields[j], fields[i] })
	head := method + w.space() + w.target() + version + w.end()
	for _, field := range fields {
		head += field + w.end()
	}
	return head + w.end() + body
}

func (w writer) host() string {
	return w.seldom(12, app, "APP.shop.test.", app+":80", secret, "SECRET.shop.test.:80", secret+":x", "other.test", "["+app+"]", "["+app+"]:80",
		app+":80@"+secret, app+", "+secret, "\r\n "+secret, address, "")
}

func (w writer) target() string {
	path := w.seldom(5, "/public/page", "/", "/admin/users", "/public/../admin/users", "/public/../private")
	if w.IntN(4) == 0 {
		segments := strings.Split(w.pick("public/page", "admin/users", "admin", "public/../admin/users", "public/x/../../private"), "/")
		path = ""
		for _, segment := range segments {
			at := w.IntN(len(segment))
			path += w.seldom(4, "/", "//", "/./", "/x/../", "/%2e/", "/x%2f..%2f", "/x//../../", "/;/", "/%2F", `/\`, "/x/..;/", "/x/%2e%2E/") +
				w.seldom(3, segment, strings.ToUpper(segment), segment+";a=b", segment+"%3b", segment+"#", segment+"%00",
					fmt.Sprintf("%s%%%02x%s", segment[:at], segment[at], segment[at+1:]), fmt.Sprintf("%s%%25%02X%s", segment[:at], segment[at], segment[at+1:]))
		}
	}
	origin := w.seldom(12, "", "http://"+app, "HTTP://"+app+":80", "http://"+secret, "https://"+secret+".", "ftp://"+secret, "http://"+app+"@"+secret, "//"+app, "x:", "http:")
	return origin + path + w.seldom(10, "", "?a=b", "?_method=DELETE", "?a&%5Fmethod=PUT", "?/../admin/", "#/../../admin/users", " x")
}

func (w writer) field() string {
	return w.pick("Accept: */*", "X: \xff", "X: 1\r\n 2", "X : 1", "X", "Expect: 100-continue", "Connection: close", "Host: "+w.host(),
		"X-HTTP-Method-Override: DELETE", "x_http_method_override: PUT", "X: 1\nX-HTTP-Method-Override: PUT", "X: 1\rX-HTTP-Method-Override: PUT",
		"Upgrade: websocket\r\nConnection: upgrade", "Upgrade: h2c", "X: 1\n\n"+strings.ReplaceAll(strings.TrimSpace(w.smuggled()), "\r", ""))
}

// smuggled is a request that no engagement of the test passes.
func (w writer) smuggled() string {
	return w.pick("POST", "DELETE") + " /admin/users HTTP/1.1\r\nHost: " + secret + "\r\n\r\n"
}

// body makes one whose content is a request to whoever frames it differently.
func (w writer) body() (fields []string, body string) {
	content := w.seldom(2, "a=b", w.smuggled())
	length := func(n int) string {
		return fmt.Sprintf(w.seldom(5, "Content-Length: %d", "content-length:%d ", "Content-Length: 0%d", "Content-Length: +%d", "Content-Length : %d",
			"Content_Length: %d", "Content-Length: %d, 0", "Content-Length:\r\n %d", "X: 1\r\n Content-Length: %d", "X: 1\nContent-Length: %d"), n)
	}
	chunked := w.seldom(3, "Transfer-Encoding: chunked", "transfer-encoding:\tCHUNKED", "Transfer-Encoding: identity", "Transfer-Encoding: gzip, chunked",
		"Transfer-Encoding : chunked", "Transfer_Encoding: chunked", "Transfer-Encoding:\r\n chunked", "X: 1\nTransfer-Encoding: chunked", "X: 1\r\n Transfer-Encoding: chunked")
	size := fmt.Sprintf(w.seldom(4, "%x", "00%X", "%x;a=b", "%x;a=\"\r\n\"", "%x ", "0x%x", "1%016x"), len(content)) + w.seldom(10, "\r\n", "\n", "\r")
	chunks := size + content + w.seldom(10, "\r\n", "\n", "", "xx") + "0\r\n" + w.seldom(10, "\r\n", "\n", "X: 1\r\n\r\n", "X\n\r\n", w.smuggled())
	switch last := "0\r\n\r\n" + content; w.IntN(9) {
	case 0, 1, 2:
		return []string{length(len(content))}, content
	case 3, 4:
		return []string{chunked}, chunks
	case 5:
		return []string{length(len(last)), chunked}, last
	case 6:
		return []string{length(len(size)), chunked}, chunks
	case 7:
		return []string{length(0), length(len(content))}, content
	default:
		// If the line feed ends the extension, the next size is content.
		return []string{chunked}, fmt.Sprintf("2;\nxx\r\n%02x\r\n%s\r\n0\r\n\r\n", len(last), last)
	}
}
