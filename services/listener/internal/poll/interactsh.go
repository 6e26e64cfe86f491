package poll

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
)

// The bounds of a client's key. The upper one bounds the work of a poll.
const minKeyBits, maxKeyBits = 2048, 8192

type registration struct {
	PublicKey []byte `json:"public-key"`
	Secret    string `json:"secret-key"`
	ID        string `json:"correlation-id"`
}

func (r registration) session() inbox.Session { return inbox.Session{ID: r.ID, Secret: r.Secret} }

func parseKey(der []byte) (*rsa.PublicKey, error) {
	parsed, _ := x509.ParsePKIXPublicKey(der)
	key, _ := parsed.(*rsa.PublicKey)
	if key == nil || key.N.BitLen() < minKeyBits || key.N.BitLen() > maxKeyBits {
		return nil, invalid("public-key must be base64 of the PEM of an RSA key of %d to %d bits", minKeyBits, maxKeyBits)
	}
	return key, nil
}

func (v visit) register(ctx context.Context) error {
	var r registration
	if err := v.decode(&r, false); err != nil {
		return err
	}
	var der []byte
	if block, _ := pem.Decode(r.PublicKey); block != nil {
		der = block.Bytes
	}
	// A key that cannot be used would lose each poll's callbacks.
	_, _, err := newSecret(der)
	if err == nil {
		err = v.inbox.Register(ctx, v.who, r.session(), der)
	}
	if err == nil {
		v.send(http.StatusOK, object{"message": "registration successful"})
	}
	return err
}

func (v visit) deregister(ctx context.Context) error {
	var r registration
	err := v.decode(&r, false)
	if err == nil {
		err = v.inbox.Deregister(ctx, v.who, r.session())
	}
	if err == nil {
		v.send(http.StatusOK, object{"message": "deregistration successful"})
	}
	return err
}

// newSecret returns a cipher, and its key as only the client can read it. Each poll has its own, so none is stored.
func newSecret(publicKey []byte) (block cipher.Block, wrapped []byte, err error) {
	key, err := parseKey(publicKey)
	if err != nil {
		return nil, nil, err
	}
	secret := make([]byte, 32)
	rand.Read(secret)
	if wrapped, err = rsa.EncryptOAEP(sha256.New(), rand.Reader, key, secret, nil); err != nil {
		return nil, nil, invalid("public-key cannot be used: %v", err)
	}
	block, err = aes.NewCipher(secret)
	return block, wrapped, err
}

func (v visit) poll(ctx context.Context) error {
	query := v.r.URL.Query()
	session := inbox.Session{ID: query.Get("id"), Secret: query.Get("secret")}
	publicKey, callbacks, err := v.inbox.Poll(ctx, v.who, session)
	if err != nil {
		return err
	}
	block, wrapped, err := newSecret(publicKey)
	if err != nil {
		return err
	}
	mode := cipher.NewCTR
	if strings.HasPrefix(v.r.URL.Path, "/cfb/") {
		mode = cipher.NewCFBEncrypter //nolint:staticcheck // Clients before 1.3 read nothing else, and do not say which they are.
	}
	data := make([][]byte, len(callbacks))
	for i, c := range callbacks {
		text, err := json.Marshal(interaction(c, session.ID))
		if err != nil {
			return err
		}
		iv := make([]byte, aes.BlockSize)
		rand.Read(iv)
		mode(block, iv).XORKeyStream(text, text)
		data[i] = slices.Concat(iv, text)
	}
	v.send(http.StatusOK, object{"data": data, "extra": nil, "aes_key": wrapped})
	return nil
}

func interaction(c *firebreakv1.Callback, session string) object {
	labels := strings.Split(c.GetHost(), ".")
	i := slices.IndexFunc(labels, func(label string) bool { return strings.Contains(label, session) })
	// A payload is the session's id and a nonce, and a tool may put anything before it or after a hyphen.
	_, rest, _ := strings.Cut(labels[i], session)
	nonce, _, _ := strings.Cut(rest, "-")
	return object{
		// Clients show HTTPS only by the name of HTTP.
		"protocol": strings.Replace(c.GetProtocol(), "https", "http", 1), "unique-id": session + nonce, "full-id": strings.Join(labels[:i+1], "."),
		"q-type": c.GetQueryType(), "raw-request": string(c.GetRequest()), "raw-response": string(c.GetResponse()),
		"smtp-from": c.GetMailFrom(), "remote-address": c.GetSource(), "timestamp": c.GetTime().AsTime(),
	}
}
