package mint

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func newAuthority(t *testing.T) *Authority {
	certificate, key, err := New("shop")
	testenv.Check(t, err)
	a, err := Load(certificate, key)
	testenv.Check(t, err)
	return a
}

func TestAGuestFindsWrongWhatIsWrongWithTheServersCertificate(t *testing.T) {
	a, other := newAuthority(t), newAuthority(t)
	roots := x509.NewCertPool()
	roots.AddCert(a.Certificate)
	want := func(host, problem string) func(*tls.Certificate, error) {
		return func(made *tls.Certificate, err error) {
			t.Helper()
			testenv.Check(t, err)
			leaf, err := x509.ParseCertificate(made.Certificate[0])
			testenv.Check(t, err)
			if _, err = leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots}); !strings.Contains(fmt.Sprint(err), problem) {
				t.Errorf("for %s: got %v, want %s", host, err, problem)
			}
		}
	}
	const none = "<nil>"
	want("app.test", none)(a.For("app.test", "2001:db8::1"))
	want("2001:db8::1", none)(a.For("app.test", "2001:db8::1"))
	want("other.test", "not other.test")(a.For("app.test"))
	want("app.test", "unknown authority")(other.For("app.test"))

	theirs := new(lab.CA).SelfSigned("app.test").Leaf
	want("app.test", none)(a.Like(theirs, true))
	want("other.test", "not other.test")(a.Like(theirs, true))
	want("app.test", "unknown authority")(a.Like(theirs, false))
	theirs = new(lab.CA).SelfSigned("app.test").Leaf
	theirs.NotAfter = theirs.NotBefore
	want("app.test", "expired")(a.Like(theirs, true))
}

func TestTheCacheIsBounded(t *testing.T) {
	a := newAuthority(t)
	first, err := a.For("app.test")
	if again, _ := a.For("app.test"); again != first || err != nil {
		t.Fatalf("it was signed twice: %v", err)
	}
	for i := range maxCached {
		_, err := a.For(fmt.Sprint("app", i, ".test"))
		testenv.Check(t, err)
	}
	if len(a.cached) > maxCached {
		t.Errorf("%d are kept", len(a.cached))
	}
}
