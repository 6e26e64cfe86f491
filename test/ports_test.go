package test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// On port 7001, this answers with the hash of its input once that has ended. On 7002 it speaks first, and on 7003 it only listens.
const portServers = `python3 -c "
import hashlib, socket, threading
def serve(listener, talk):
    while True:
        with listener.accept()[0] as c: talk(c)
def hash(c): c.sendall(hashlib.sha256(c.makefile('rb').read()).hexdigest().encode())
def greet(c): c.sendall(b'hello'); c.shutdown(socket.SHUT_WR); open('/heard', 'wb').write(c.makefile('rb').read())
threading.Thread(target=serve, args=(socket.create_server(('127.0.0.1', 7001)), hash)).start()
threading.Thread(target=serve, args=(socket.create_server(('::1', 7002), family=socket.AF_INET6), greet)).start()
idle = socket.create_server(('', 7003), backlog=512)
print('ready', flush=True)
threading.Event().wait()"`

func TestPortsAreForwardedIntoAGuestUntilItIsHalted(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.guest(t)
	g.awaitOutput(g.start(&firebreakv1.StartCommandRequest{Spec: shell(portServers)}).GetId(), 6)

	cmd := w.access.Command(t.Context(), "sandbox", "forward", g.GetId(), "0:7001", "0:7002", "0:7009")
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, w.Host.Do(cmd.Start))
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	lines := bufio.NewScanner(stdout)
	dialNext := func() (net.Conn, error) {
		lines.Scan()
		address, _, _ := strings.Cut(lines.Text(), " ")
		contains(t, address, "127.0.0.1:")
		return w.Host.Dial(t.Context(), address)
	}
	dial := func() *net.TCPConn {
		conn, err := dialNext()
		check(t, err)
		t.Cleanup(func() { conn.Close() })
		tcp, _ := conn.(*net.TCPConn)
		return tcp
	}
	readAll := func(r io.Reader) string {
		data, err := io.ReadAll(r)
		check(t, err)
		return string(data)
	}

	// Either side may finish first.
	hashing := dial()
	_, err = io.Copy(hashing, noise(3<<20))
	check(t, err)
	check(t, hashing.CloseWrite())
	equal(t, "the answer", readAll(hashing), hashOf(t, noise(3<<20)))
	greeting := dial()
	equal(t, "the greeting", readAll(greeting), "hello")
	fmt.Fprint(greeting, "goodbye")
	greeting.Close()
	equal(t, "what the server heard", g.sh("until [ -s /heard ]; do sleep 0.1; done; cat /heard"), "goodbye")
	unheard, err := dialNext()
	if err == nil { // The reset can come before the dial returns.
		_, err = io.ReadAll(unheard)
		unheard.Close()
	}
	contains(t, fmt.Sprint(err), "reset")
	_, err = w.DialPort(t.Context(), g.GetId(), 7009)
	wantCode(t, err, codes.FailedPrecondition, "nothing listens on port 7009")
	contains(t, w.cli(t, "sandbox", "forward", g.GetId(), "80:http").stderr, `"80:http" is not PORT or LOCAL:PORT`)

	end := g.awaitEvent("port.end", func(e *firebreakv1.Event) bool { return e.GetPort().GetPort() == 7001 })
	equal(t, "the evidence", bodyNamed(end, "sent").GetSha256()+end.GetReason(), string(bodyNamed(end, "received").GetData()))
	g.awaitEvent("port.end", func(e *firebreakv1.Event) bool { return e.GetPort().GetPort() == 7002 })

	var open []*firebreak.PortConn
	for range 128 {
		conn, err := w.DialPort(t.Context(), g.GetId(), 7003)
		check(t, err)
		defer conn.Close()
		open = append(open, conn)
	}
	_, err = w.DialPort(t.Context(), g.GetId(), 7003)
	wantCode(t, err, codes.ResourceExhausted, "128 forwarded connections")
	w.pause(t, g.engagementTarget())
	_, err = io.ReadAll(open[0])
	wantCode(t, err, codes.FailedPrecondition, "paused")
	_, err = w.DialPort(t.Context(), g.GetId(), 7003)
	wantCode(t, err, codes.FailedPrecondition, "paused")
}
