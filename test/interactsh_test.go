package test

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestTheRealInteractshClientWorksInAGuest(t *testing.T) {
	w := shared(t)
	set := w.declareReplicas(t, oneReplica)
	g := set.sandbox()
	w.ok(t, "sandbox", "cp", filepath.Join(string(testenv.Prefix()), "build", "interactsh-client"), g.GetId()+":/usr/local/bin/interactsh-client")
	// The client has public resolvers built in. With no route to them, and no resolver at all, it needs /etc/hosts.
	g.sh("ip route del default; ip -6 route del default; ip route add %s via %s; : >/etc/resolv.conf", guestnet.Virtual, guestnet.Gateway4)
	// -duc keeps it from asking its makers for a newer version. Its dialer can close its own connection, if a handshake
	// ends before the goroutine that times it has first run, as on one slow CPU. Only for that is it started again.
	payload := g.sh(`for try in 1 2 3 4 5; do
			INTERACTSH_TLS_VERIFY=true interactsh-client -duc -nf -server %s -pi 1 -json -o /found -ps -psf /payload >/log 2>&1 &
			while [ ! -s /payload ] && kill -0 $! 2>/dev/null; do sleep 0.2; done
			[ -s /payload ] && exec cat /payload
			grep -q 'use of closed network connection' /log || break
		done; cat /log; exit 1`, guestnet.ListenerName)
	set.await()
	replica := set.replica("web.replica.test").standIn()
	label, _, _ := strings.Cut(payload, ".")
	backwards := []byte(label)
	slices.Reverse(backwards)
	contains(t, replica.get("https://"+"data."+payload+"/ssrf").passed(t), string(backwards))
	replica.get("http://someoneelse." + guestnet.ListenerName).passed(t)
	check(t, sendMail(replica.dial(payload+":25"), "user@"+payload, "Subject: blind\r\n\r\n"))

	var found string
	eventually(t, func() error {
		if found = g.sh("cat /found"); !strings.Contains(found, `"smtp"`) {
			return fmt.Errorf("it has found %s, and says %s", found, g.sh("cat /log"))
		}
		return nil
	})
	contains(t, found, `"protocol":"dns"`, `"q-type":"A"`, `"protocol":"http"`, "GET /ssrf", `"unique-id":"`+label, `"full-id":"data.`+label, "Subject: blind", `"smtp-from":"shop@shop.test"`)
	if strings.Contains(found, "someoneelse") || strings.Count(found, "GET /ssrf") != 1 {
		t.Errorf("it has found %s", found)
	}
}

// oldClient polls as interactsh's client did before 1.3, which is a second version too many to build.
type oldClient struct {
	key                *rsa.PrivateKey
	server, id, secret string
}

func newOldClient(t *testing.T, server string) oldClient {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	check(t, err)
	return oldClient{key, server, "c0123456789012345678", "right"}
}

func (c oldClient) call(s standIn, path string) answer {
	der, err := x509.MarshalPKIXPublicKey(&c.key.PublicKey)
	check(s.t, err)
	body, err := json.Marshal(map[string]any{"public-key": pem.EncodeToMemory(&pem.Block{Type: "RSA PUBLIC KEY", Bytes: der}), "secret-key": c.secret, "correlation-id": c.id})
	check(s.t, err)
	return s.send("POST", c.server+"/cfb"+path, string(body))
}

func (c oldClient) ask(s standIn) answer {
	return s.get(c.server + "/cfb/poll?id=" + c.id + "&secret=" + c.secret)
}

func (c oldClient) poll(s standIn) (all string) {
	s.t.Helper()
	reply := decoded[struct {
		Data [][]byte
		Key  []byte `json:"aes_key"`
	}](s.t, c.ask(s), http.StatusOK)
	secret, err := rsa.DecryptOAEP(sha256.New(), nil, c.key, reply.Key, nil)
	check(s.t, err)
	block, err := aes.NewCipher(secret)
	check(s.t, err)
	for _, data := range reply.Data {
		text := data[aes.BlockSize:]
		cipher.NewCFBDecrypter(block, data[:aes.BlockSize]).XORKeyStream(text, text) //nolint:staticcheck // That is the protocol.
		all += string(text)
	}
	return all
}

// sessionsKeepApart takes two sandboxes and a replica of one engagement, and a sandbox of another.
func sessionsKeepApart(t *testing.T, sandbox, fork, replica, foreign standIn) {
	client := newOldClient(t, listenerURL)
	guesser, misnamed := client, client
	guesser.secret, misnamed.id = "wrong", "%"
	url := "http://" + client.id + "nonce." + guestnet.ListenerName
	replica.get(url + "/before").passed(t)
	client.call(sandbox, "/register").passed(t)
	client.call(sandbox, "/register").passed(t) // As a client's keep-alive does.
	replica.get(url + "/after").passed(t)

	guesser.call(sandbox, "/register").fails(t, http.StatusBadRequest, "already exists")
	misnamed.call(sandbox, "/register").fails(t, http.StatusBadRequest, "correlation-id must")
	sandbox.send("POST", listenerURL+"/register", `{"public-key": "AA=="}`).fails(t, http.StatusBadRequest, "an RSA key")
	for _, a := range []answer{guesser.ask(sandbox), guesser.call(sandbox, "/deregister"), client.ask(foreign)} {
		a.fails(t, http.StatusBadRequest, "could not get correlation-id")
	}
	client.call(foreign, "/register").passed(t)
	replica.get(url + "/after").passed(t)
	equal(t, "what the same session finds in another engagement", client.poll(foreign), "")

	for _, s := range []standIn{fork, sandbox} {
		if found := client.poll(s); strings.Count(found, "GET /after") != 2 || strings.Contains(found, "/before") {
			t.Errorf("it found %s", found)
		}
		equal(t, "a second poll", client.poll(s), "")
		client.call(s, "/deregister").passed(t)
	}
	client.ask(sandbox).fails(t, http.StatusBadRequest, "could not get correlation-id")
}
