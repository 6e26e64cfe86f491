package listener

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A pair shares a database. The tests send each engagement to both, as no caller would for long.
type pair [2]*running

// each calls f n times at each listener, all at once, and returns how many it reports.
func (p pair) each(n int, f func(l *running, i int) bool) int64 {
	var calls sync.WaitGroup
	var count atomic.Int64
	for i := range 2 * n {
		calls.Go(func() {
			if f(p[i%2], i) {
				count.Add(1)
			}
		})
	}
	calls.Wait()
	return count.Load()
}

func TestSeveralListeners(t *testing.T) {
	c, server := newCluster(t), storetest.NewPostgres(t)
	two := func(t *testing.T, change func(*service.ListenerConfig)) pair {
		place := server.Place(t)
		return pair{c.start(t, place, change), c.start(t, place, change)}
	}
	t.Run("together", func(t *testing.T) {
		p := two(t, nil)
		t.Run("one order", func(t *testing.T) { keepOneOrder(t, c.job(t, "a"), p) })
		t.Run("long polls", func(t *testing.T) { wakeEachOther(t, c.job(t, "a"), p) })
		t.Run("leased ports", func(t *testing.T) { joinLeases(t, c.job(t, "a"), p) })
		t.Run("public ports", func(t *testing.T) { sharePorts(t, c, p) })
		t.Run("without the database", func(t *testing.T) { failClosed(t, c.job(t, "a"), p, server) })
		t.Run("when one ends", func(t *testing.T) { carryOn(t, c.job(t, "a"), p) })
	})
	t.Run("quotas", func(t *testing.T) {
		shareQuotas(t, c.job(t, "a"), two(t, func(c *service.ListenerConfig) { c.Board.Messages, c.Callbacks.Total, c.Callbacks.Names = 7, 9, 3 }))
	})
	t.Run("rates", func(t *testing.T) {
		shareRates(t, c.job(t, "a"), two(t, func(c *service.ListenerConfig) { c.Board.MessagesPerSecond, c.Callbacks.PerSecond = 4, 2 }))
	})
	t.Run("only with one database and one domain", func(t *testing.T) {
		place := server.Place(t)
		c.start(t, place, nil)
		_, err := c.tryStart(t, server.Place(t), nil)
		contains(t, err, "does not share this one's database")
		_, err = c.tryStart(t, storetest.SQLite(t), nil)
		contains(t, err, "does not share this one's database")
		_, err = c.tryStart(t, place, func(c *service.ListenerConfig) { c.Network.Domain = "other.test" })
		contains(t, err, "they must be the same")
	})
	t.Run("not beside one with files", func(t *testing.T) {
		testenv.Check(t, c.etcd.Listeners.Put(t.Context(), state.Key{"other"}, &meshv1.ListenerRecord{Address: "127.0.0.1:1", Domain: "oast.test"}))
		_, err := c.tryStart(t, storetest.SQLite(t), nil)
		contains(t, err, `the listener "other" is running at 127.0.0.1:1, and does not share`)
	})
}

func keepOneOrder(t *testing.T, j job, p pair) {
	n := testenv.Size(20, 200)
	want := make([]string, 2*n)
	var followed []string
	var following sync.WaitGroup
	following.Go(func() {
		for turn := 0; len(followed) < 2*n; turn++ {
			for _, m := range must(j.read(p[turn%2], &firebreakv1.ReadMessagesRequest{AfterId: uint64(len(followed)), Wait: durationpb.New(time.Minute)})).GetMessages() {
				followed = append(followed, fmt.Sprint(m.GetId(), ":", m.GetText()))
			}
		}
	})
	p.each(n, func(l *running, i int) bool {
		id := must(j.post(l, "x", "t", fmt.Sprint(i)))
		equal(t, "a repeat at the other", must(j.post(p[(i+1)%2], "x", "t", fmt.Sprint(i))), id)
		want[id-1] = fmt.Sprint(id, ":", i)
		return true
	})
	following.Wait()
	equal(t, "followed", followed, want)
	equal(t, "events of messages", len(j.evidence("board.post")), 2*n)

	equal(t, "answered", p.each(n, func(l *running, i int) bool { return j.callBack(l, "x.test", fmt.Sprint("/", i), "") == "200" }), 2*n)
	paths := map[string]bool{}
	for i, callback := range must(j.callbacks(p[0], &firebreakv1.ReadCallbacksRequest{PageSize: 1000})).GetCallbacks() {
		equal(t, "a callback's id", callback.GetId(), i+1)
		paths[callback.GetSummary()] = true
	}
	equal(t, "callbacks and their events", fmt.Sprint(len(paths), len(j.evidence("callback"))), fmt.Sprint(2*n, 2*n))
}

// wakeEachOther gives a poll less time than it would wait if nothing woke it.
func wakeEachOther(t *testing.T, j job, p pair) {
	patience := durationpb.New(5 * time.Minute)
	for round := range uint64(3) {
		woken := make(chan error, 2)
		go func() {
			_, err := j.read(p[0], &firebreakv1.ReadMessagesRequest{Topic: "t", AfterId: round, Wait: patience})
			woken <- err
		}()
		go func() {
			_, err := j.callbacks(p[0], &firebreakv1.ReadCallbacksRequest{AfterId: round, Wait: patience})
			woken <- err
		}()
		j.messages(p[0], "") // They are likely to be waiting after this.
		must(j.post(p[1], "x", "t", fmt.Sprint(round)))
		j.callBack(p[1], "x.test", "/", "")
		for range 2 {
			select {
			case err := <-woken:
				testenv.Check(t, err)
			case <-time.After(90 * time.Second):
				t.Fatal("a poll at one listener has not heard of what came to the other")
			}
		}
	}
}

func (j job) awaitCallbacks(l *running, after uint64) {
	must(j.callbacks(l, &firebreakv1.ReadCallbacksRequest{AfterId: after, Wait: durationpb.New(time.Minute)}))
}

func joinLeases(t *testing.T, j job, p pair) {
	port := must(j.mint(p[0], true)).GetLease().GetPort()
	// The first has the lobby from here on.
	target := j.dial(p[0], "web", toListener, "", port)
	j.awaitCallbacks(p[1], 0)
	joined(t, target, j.dial(p[1], "", toListener, "", port))
	joined(t, j.dial(p[0], "", toListener, "", port), j.dial(p[1], "web", toListener, "", port))

	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(outsider)}}
	joined(t, must(dialer.DialContext(t.Context(), "tcp", fmt.Sprint(p[1].face, ":", port))), j.dial(p[1], "", toListener, "", port))
	var sources []string
	testenv.Eventually(t, func() error {
		sources = nil
		for _, callback := range must(j.callbacks(p[1], &firebreakv1.ReadCallbacksRequest{})).GetCallbacks() {
			sources = append(sources, callback.GetSource()+" "+callback.GetSummary())
		}
		if len(sources) < 6 {
			return fmt.Errorf("it has %q", sources)
		}
		return nil
	})
	equal(t, "callbacks", slices.Sorted(slices.Values(sources)), "[127.0.0.1 closed 127.0.0.1 opened web closed web closed web opened web opened]")
	equal(t, "pieces", len(j.evidence("callback.data")), 6)
}

func sharePorts(t *testing.T, c *cluster, p pair) {
	var ports sync.Map
	leased := p.each(6, func(l *running, i int) bool {
		name, err := c.job(t, fmt.Sprint("tenant-", i)).mint(l, true)
		if _, taken := ports.Swap(name.GetLease().GetPort(), true); err == nil && taken {
			t.Errorf("two have the port %d", name.GetLease().GetPort())
		}
		return err == nil
	})
	equal(t, "of the five that were left", leased, 5)
}

func failClosed(t *testing.T, j job, p pair, server *storetest.Postgres) {
	must(j.post(p[0], "x", "t", "before"))
	testenv.Check(t, j.putRoutes(p[0]))
	woken := make(chan error, 1)
	go func() {
		for {
			page, err := j.read(p[0], &firebreakv1.ReadMessagesRequest{AfterId: 1, Wait: durationpb.New(5 * time.Minute)})
			if status.Code(err) != codes.Unavailable {
				if err == nil && len(page.GetMessages()) != 1 {
					err = fmt.Errorf("it has read %v", page)
				}
				woken <- err
				return
			}
			time.Sleep(100 * time.Millisecond)
		}
	}()
	server.Stop()
	for _, l := range p {
		_, errPost := j.post(l, "x", "t", "during")
		_, errRead := j.callbacks(l, &firebreakv1.ReadCallbacksRequest{})
		for _, err := range []error{errPost, errRead, j.putRoutes(l)} {
			if status.Code(err) != codes.Unavailable || strings.Contains(err.Error(), "127.") {
				t.Errorf("while it is down: %v", err)
			}
		}
		if answer := j.callBack(l, "x.test", "/", ""); answer == "200" {
			t.Error("a callback was answered, and cannot have been stored")
		}
		contains(t, j.askVirtual(l), "503 the listener cannot read")
	}
	testenv.Check(t, server.Start(t.Context()))
	testenv.Eventually(t, func() error {
		_, err := j.post(p[1], "x", "t", "after")
		return err
	})
	testenv.Check(t, <-woken)
	equal(t, "afterwards", fmt.Sprint(j.messages(p[0], ""), j.callBack(p[0], "x.test", "/", ""), " ", j.askVirtual(p[1])), "[1:before 2:after]200 202 a")
	equal(t, "events", fmt.Sprint(len(j.evidence("board.post")), len(j.evidence("callback"))), "2 1")
}

// carryOn leaves the record of the one that ends, as its death would.
func carryOn(t *testing.T, j job, p pair) {
	const port = 4444
	must(firebreakv1.NewCallbackServiceClient(p[0]).CreateCallbackName(j.as("x"), &firebreakv1.CreateCallbackNameRequest{Engagement: j.name, Port: port}))
	waiting := j.dial(p[0], "web", toListener, "", port)
	j.awaitCallbacks(p[0], 0)
	must(j.post(p[0], "x", "t", "before"))
	records := must(j.cluster.etcd.Listeners.All(t.Context(), nil))
	p[0].stop()
	for i, record := range records {
		testenv.Check(t, j.cluster.etcd.Listeners.Put(t.Context(), state.Key{fmt.Sprint(i)}, record))
	}
	if _, err := io.ReadAll(waiting); err == nil || errors.Is(err, io.EOF) {
		t.Errorf("a connection that was waiting there: %v", err)
	}

	either, disconnect := service.NewListenerConn(j.cluster.etcd, j.cluster.creds[pki.Scheduler])
	defer disconnect()
	equal(t, "the next message", must(j.post(either, "x", "t", "after")), 2)
	for range 12 { // Some would have gone to each.
		equal(t, "another engagement's", must(j.cluster.job(t, "b").post(either, "x", "t", "first")), 1)
	}
	joined(t, j.dial(p[1], "web", toListener, "", port), j.dial(p[1], "", toListener, "", port))
}

func shareQuotas(t *testing.T, j job, p pair) {
	equal(t, "messages", p.each(8, func(l *running, i int) bool {
		_, err := j.post(l, "x", "t", fmt.Sprint(i))
		return err == nil
	}), 7)
	equal(t, "names", p.each(8, func(l *running, _ int) bool {
		_, err := j.mint(l, false)
		return err == nil
	}), 3)
	equal(t, "callbacks", p.each(12, func(l *running, _ int) bool { return j.callBack(l, "x.test", "/", "") == "200" }), 9)
	for _, l := range p {
		testenv.Eventually(t, func() error {
			if refused := must(j.callbacks(l, &firebreakv1.ReadCallbacksRequest{})).GetRefused(); refused != 15 {
				return fmt.Errorf("%d are counted as refused", refused)
			}
			return nil
		})
	}
}

// shareRates offers both more than the rate for some seconds. On a slower machine it allows more, and never less.
func shareRates(t *testing.T, j job, p pair) {
	var texts atomic.Int64
	post := func(l *running, author string) bool {
		_, err := j.post(l, author, "t", fmt.Sprint(texts.Add(1)))
		return err == nil
	}
	for _, flood := range []struct {
		of               string
		perSecond, burst float64
		try              func(l *running, i int) bool
	}{
		{"one author's messages", 1, 1, func(l *running, _ int) bool { return post(l, "x") }},
		{"messages", 4, 4, func(l *running, i int) bool { return post(l, fmt.Sprint("author-", i)) }},
		{"callbacks", 2, 4, func(l *running, _ int) bool { return j.callBack(l, "x.test", "/", "") == "200" }},
	} {
		began, admitted := time.Now(), int64(0)
		for time.Since(began) < 2*time.Second {
			admitted += p.each(6, flood.try)
		}
		if most := flood.burst + flood.perSecond*time.Since(began).Seconds(); admitted == 0 || float64(admitted) > most {
			t.Errorf("%s: %d were admitted, and the rate allows %.1f", flood.of, admitted, most)
		}
	}
}
