package meter

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"math"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// The ledger says until when each rate is booked. To take n, a host moves that on by n times the
// rate's interval, from now at the earliest. So all hosts together get no more than the rate.
const (
	// horizon is how far ahead a rate may be booked, and so how much a host may have in stock.
	horizon = 500 * time.Millisecond
	// burst is how much of a rate a host may let go at once. It makes up for timers that fire late.
	burst = 50 * time.Millisecond
	// memory is how long a use counts as recent, here or on another host.
	memory = 2 * time.Second
	// maxBookings bounds the ledger. Per-target rates may have half, so that they cannot crowd out
	// the rates that their own traffic needs too. A rate that finds no room waits for it.
	maxBookings = 8192
)

type bucketKey struct {
	owner string
	kind  Kind
}

// A bucket is this host's part of one rate.
type bucket struct {
	bucketKey
	perTarget bool
	rate      float64
	// name is its key in the ledger.
	name string

	// stock is what was booked and has not been used. It was last reviewed at checked, when the host
	// meant to have target.
	stock, target int
	checked       time.Time
	// mine is the booking that this host last made, and rival when it last saw another's.
	mine  int64
	rival time.Time
	// retry is when there will next be something to book.
	retry time.Time

	// level spreads the stock over time. It rises at the rate, and was last worked out at filled.
	level  float64
	filled time.Time
	// recent is about how many were used in the second before lastUse.
	recent  float64
	lastUse time.Time

	// wanted is what its waiters have yet to get, whichever queue they are in.
	wanted int
	queue  queue
	timer  *time.Timer
}

// setRate starts afresh in the ledger, where a slow rate may be booked for minutes.
func (b *bucket) setRate(rate float64, now time.Time) {
	b.ready(now)
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %v %s", b.kind, rate, b.owner))
	b.name = base64.RawURLEncoding.EncodeToString(sum[:6]) // Two that collide only slow each other.
	b.rate, b.stock, b.target, b.retry = rate, 0, 0, time.Time{}
}

// in returns how many the rate allows in d, rounded down.
func (b *bucket) in(d time.Duration) int { return int(b.rate * d.Seconds()) }

// ready returns how many may go now.
func (b *bucket) ready(now time.Time) int {
	b.level, b.filled = min(b.level+b.rate*now.Sub(b.filled).Seconds(), 1+b.rate*burst.Seconds()), now
	return min(b.stock, int(b.level))
}

func (b *bucket) take(n int, now time.Time) {
	b.stock -= n
	b.level -= float64(n)
	b.recent, b.lastUse = b.pace(now)+float64(n), now
}

// pace is about how many a second have lately been used.
func (b *bucket) pace(now time.Time) float64 {
	return b.recent * math.Exp(-now.Sub(b.lastUse).Seconds())
}

// forgettable is what keeps a stock from being saved up.
func (b *bucket) forgettable(now time.Time) bool {
	b.ready(now)
	return b.wanted == 0 && b.level >= 1 && now.Sub(b.lastUse) > 2*memory
}

// due reports whether the next round should see to this bucket.
func (b *bucket) due(now time.Time) bool {
	// One that is in use is stocked ahead of need, unless its rate is so slow that a waste would show.
	ahead := now.Sub(b.lastUse) < memory && b.in(horizon) > 0
	if b.wanted == 0 && !ahead || now.Before(b.retry) {
		return false
	}
	return b.stock < min(b.wanted, b.most()) || b.stock*4 < b.target*3 || now.Sub(b.checked) >= review
}

func (b *bucket) most() int { return b.in(horizon) + 1 }

// A booking is what a round does for a bucket, once it is stored.
type booking struct {
	bucket      *bucket
	name        string
	got, target int
	until       int64
	retry       time.Time
}

// book needs the lock. It reports whether it changed the ledger.
func (m *Meter) book(ledger *meshv1.Ledger, now time.Time) (bookings []booking, changed bool) {
	if ledger.Booked == nil {
		ledger.Booked = map[string]int64{}
	}
	past := now.Add(-memory)
	if len(ledger.Booked) >= maxBookings/8 {
		past = now // The others only tell hosts of each other.
	}
	maps.DeleteFunc(ledger.Booked, func(_ string, until int64) bool { return until < past.UnixNano() })
	for _, b := range m.buckets {
		room := maxBookings
		if b.perTarget {
			room /= 2
		}
		until, listed := ledger.Booked[b.name]
		if !b.due(now) || !listed && len(ledger.Booked) >= room {
			continue
		}
		if listed && until != b.mine {
			b.rival = now
		}
		booking := b.book(until, now)
		if bookings = append(bookings, booking); booking.got > 0 {
			ledger.Booked[b.name], changed = booking.until, true
		}
	}
	return bookings, changed
}

func (b *bucket) book(until int64, now time.Time) booking {
	// A host that is alone takes all that it may. Otherwise it takes what it is likely to use.
	target := b.most()
	if b.in(horizon) == 0 || now.Sub(b.rival) < memory {
		target = min(target, b.wanted+int(b.pace(now)*horizon.Seconds())+b.in(horizon)/50)
	}
	next := booking{bucket: b, name: b.name, target: target}
	from := max(until, now.UnixNano())
	if free := horizon - time.Duration(from-now.UnixNano()); free >= 0 {
		next.got = max(0, min(target-b.stock, b.in(free)+1))
	}
	next.until = from + int64(math.Ceil(float64(next.got)/b.rate*float64(time.Second)))
	next.retry = now.Add(time.Duration(next.until-now.UnixNano()) - horizon)
	return next
}

func (k booking) apply(now time.Time) {
	b := k.bucket
	if b.name != k.name {
		return // Its rate has changed meanwhile.
	}
	b.stock = min(b.stock+k.got, 2*k.target+1)
	b.target, b.checked, b.retry = k.target, now, k.retry
	if k.got > 0 {
		b.mine = k.until
	}
}
