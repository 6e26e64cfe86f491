package console

import (
	"crypto/rand"
	"crypto/sha256"
	"maps"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/token"
)

const (
	maxPasses      = 4096
	maxTokenPasses = 16
)

// passes are secrets that stand for tokens for a while: sessions, or the tickets in links. They are
// in memory alone, and are safe for concurrent use.
type passes struct {
	lifetime, idle time.Duration

	mu  sync.Mutex
	all map[digest]*pass
}

// A digest is looked up in place of its secret, so that the time which that takes gives nothing away.
type digest [sha256.Size]byte

func digestOf(secret string) digest { return sha256.Sum256([]byte(secret)) }

type pass struct {
	token        token.Token
	issued, used time.Time
}

func newPasses(lifetime, idle time.Duration) *passes {
	return &passes{lifetime: lifetime, idle: idle, all: map[digest]*pass{}}
}

func newSecret() string { return rand.Text() }

func (p *passes) over(_ digest, one *pass) bool {
	return time.Since(one.issued) >= p.lifetime || time.Since(one.used) >= p.idle
}

// add never refuses, and makes room at the cost of whoever has the most: nobody can keep another
// tenant from its kill switch by signing in.
func (p *passes) add(secret string, t token.Token) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.all, p.over)
	own, byTenant, largest := 0, map[string]int{}, ""
	for _, one := range p.all {
		if one.token == t {
			own++
		}
		if byTenant[one.token.Tenant]++; byTenant[one.token.Tenant] > byTenant[largest] {
			largest = one.token.Tenant
		}
	}
	if own >= maxTokenPasses {
		p.dropIdlest(func(other token.Token) bool { return other == t })
	} else if len(p.all) >= maxPasses {
		p.dropIdlest(func(other token.Token) bool { return other.Tenant == largest })
	}
	p.all[digestOf(secret)] = &pass{t, time.Now(), time.Now()}
}

func (p *passes) dropIdlest(among func(token.Token) bool) {
	var idlest digest
	for key, one := range p.all {
		if among(one.token) && (p.all[idlest] == nil || one.used.Before(p.all[idlest].used)) {
			idlest = key
		}
	}
	delete(p.all, idlest)
}

// find returns the token that a secret stands for.
func (p *passes) find(key digest, keep bool) (token.Token, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	one := p.all[key]
	if one == nil || p.over(key, one) {
		delete(p.all, key)
		return token.Token{}, false
	}
	if one.used = time.Now(); !keep {
		delete(p.all, key)
	}
	return one.token, true
}
