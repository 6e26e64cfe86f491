package listener

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestAListenerOnEachDatabase(t *testing.T) {
	c := newCluster(t)
	kinds := map[string]func(testing.TB) database.Place{"sqlite": storetest.SQLite, "postgres": storetest.NewPostgres(t).Place}
	for kind, place := range kinds {
		t.Run(kind, func(t *testing.T) {
			place := place(t)
			l := c.start(t, place, nil)
			t.Run("board", func(t *testing.T) { usesTheBoard(t, c.job(t, "a"), l) })
			t.Run("callbacks", func(t *testing.T) { takesCallbacks(t, c.job(t, "a"), l) })
			t.Run("interactsh", func(t *testing.T) { servesInteractsh(t, c.job(t, "a"), l) })
			t.Run("closing", func(t *testing.T) { forgetsWhatHasClosed(t, c, l) })
			t.Run("purge", func(t *testing.T) { purges(t, c, l, place) })
		})
	}
	for from, to := range map[string]string{"sqlite": "postgres", "postgres": "sqlite"} {
		t.Run("a dump from "+from+" to "+to, func(t *testing.T) { movesByDump(t, c, kinds[from](t), kinds[to](t)) })
	}
}

func usesTheBoard(t *testing.T, j job, l *running) {
	equal(t, "the first", must(j.post(l, "x", "b", "one", &firebreakv1.BoardAttachment{Name: "f", Data: []byte{0, 255}}, &firebreakv1.BoardAttachment{Name: "empty"})), 1)
	for i, text := range []string{"two\x00", "three", "three"} {
		equal(t, text, must(j.post(l, "x", "a", text)), min(i+2, 3))
	}
	_, err := j.post(l, "x", "other", "three")
	equal(t, "a request id for another message", status.Code(err), codes.AlreadyExists)
	equal(t, "one topic", j.messages(l, "a"), "[2:two\x00 3:three]")
	equal(t, "another engagement's", j.cluster.job(t, "b").messages(l, ""), "[]")
	sandbox := func(path string) string {
		return ask(j.dial(l, "", meshv1.Destination_DESTINATION_BOARD, "", 80), http.MethodGet, "http://board"+path, "")
	}
	equal(t, "attachments", sandbox("/messages/1/attachments/f")+sandbox("/messages/1/attachments/empty"), "200 \x00\xff200 ")
	contains(t, sandbox("/messages/1/attachments/%00"), "404")
	var topics []string
	for _, topic := range must(firebreakv1.NewBoardServiceClient(l).ListTopics(j.as("x"), &firebreakv1.ListTopicsRequest{Engagement: j.name})).GetTopics() {
		topics = append(topics, fmt.Sprint(topic.GetName(), topic.GetMessageCount(), ":", topic.GetLastId()))
	}
	equal(t, "topics", topics, "[a2:3 b1:1]")

	for i := range 11 {
		must(j.post(l, "x", "long", fmt.Sprint(i, strings.Repeat(".", 60<<10))))
	}
	page := must(j.read(l, &firebreakv1.ReadMessagesRequest{Topic: "long"}))
	equal(t, "a page that its bytes end", fmt.Sprint(len(page.GetMessages()), page.GetMore(), page.GetCursor()), "9 true 12")
	page = must(j.read(l, &firebreakv1.ReadMessagesRequest{AfterId: 12, PageSize: 2}))
	equal(t, "the last page", fmt.Sprint(len(page.GetMessages()), page.GetMore(), page.GetCursor()), "2 false 14")
	equal(t, "events", len(j.evidence("board.post")), 14)
}

func takesCallbacks(t *testing.T, j job, l *running) {
	api, name, other := firebreakv1.NewCallbackServiceClient(l), must(j.mint(l, false)), must(j.mint(l, true))
	must(api.SetCallbackResponse(j.as("x"), &firebreakv1.SetCallbackResponseRequest{Engagement: j.name, Name: name.GetId(), Response: &firebreakv1.CallbackResponse{Status: 418}}))
	equal(t, "the answer", j.callBack(l, name.GetHost(), "/first", ""), 418)
	contains(t, ask(j.dial(l, "web", toListener, "a\x00.test", 80), http.MethodGet, "http://x/%00", ""), "200")
	for range 6 {
		equal(t, "the answer", j.callBack(l, other.GetHost(), "/large", strings.Repeat(".", 60<<10)), 200)
	}
	page := must(j.callbacks(l, &firebreakv1.ReadCallbacksRequest{Name: name.GetId()}))
	contains(t, fmt.Sprint(len(page.GetCallbacks()), page.GetCursor(), " ", page.GetCallbacks()[0].GetSummary()), "1 8 POST /first")
	page = must(j.callbacks(l, &firebreakv1.ReadCallbacksRequest{AfterId: 2}))
	equal(t, "a page that its bytes end", fmt.Sprint(len(page.GetCallbacks()), page.GetMore(), page.GetCursor()), "5 true 7")

	port := other.GetLease().GetPort()
	joined(t, j.dial(l, "web", toListener, "", port), j.dial(l, "", toListener, "", port))
	must(api.DeleteCallbackName(j.as("x"), &firebreakv1.DeleteCallbackNameRequest{Engagement: j.name, Name: name.GetId()}))
	names := must(api.ListCallbackNames(j.as("x"), &firebreakv1.ListCallbackNamesRequest{Engagement: j.name})).GetNames()
	equal(t, "names", fmt.Sprint(len(names), names[0].GetLease().GetPublic(), names[0].GetLease().GetPort()), fmt.Sprint(1, true, port))
	_, err := api.ListCallbackNames(j.as("x"), &firebreakv1.ListCallbackNamesRequest{Engagement: j.name, PageToken: "\x00"})
	equal(t, "a page token with a NUL", status.Code(err), codes.InvalidArgument)
}

func servesInteractsh(t *testing.T, j job, l *running) {
	sandbox := func(method, path, body string) string {
		return ask(j.dial(l, "", toListener, "", 80), method, "http://listener"+path, body)
	}
	key := pem.EncodeToMemory(&pem.Block{Type: "RSA PUBLIC KEY", Bytes: must(x509.MarshalPKIXPublicKey(must(rsa.GenerateKey(rand.Reader, 2048)).Public()))})
	session := fmt.Sprintf(`{"public-key": %q, "secret-key": "s", "correlation-id": "abcdef"}`, base64.StdEncoding.EncodeToString(key))
	contains(t, sandbox(http.MethodPost, "/register", session), "200")
	polled := func() int {
		var reply struct{ Data []string }
		testenv.Check(t, json.Unmarshal([]byte(strings.TrimPrefix(sandbox(http.MethodGet, "/poll?id=abcdef&secret=s", ""), "200 ")), &reply))
		return len(reply.Data)
	}
	for range 2 {
		j.callBack(l, "abcdef1.listener.firebreak.internal", "/", "")
		j.callBack(l, "other.listener.firebreak.internal", "/", "")
		equal(t, "polled twice", fmt.Sprint(polled(), polled()), "1 0")
	}
	contains(t, sandbox(http.MethodGet, "/poll?id=%00%ff&secret=s", ""), "400")
	contains(t, sandbox(http.MethodPost, "/deregister", session), "200")
	contains(t, sandbox(http.MethodGet, "/poll?id=abcdef&secret=s", ""), "400")
}

// fill stores one of each kind of thing, each with the tenant's name in it.
func (j job) fill(l *running) *firebreakv1.CallbackName {
	must(j.post(l, "x", j.tenant, j.tenant, &firebreakv1.BoardAttachment{Name: j.tenant, Data: bytes.Repeat([]byte(j.tenant), 5000)}))
	name := must(j.mint(l, true))
	equal(j.t, "a callback", j.callBack(l, name.GetHost(), "/"+j.tenant, j.tenant), 200)
	testenv.Check(j.t, j.putRoutes(l))
	equal(j.t, "a virtual service", j.askVirtual(l), "202 "+j.tenant)
	return name
}

func measure(t *testing.T, l *running, tenant string) map[string]*meshv1.Stored {
	return must(meshv1.NewStoreServiceClient(l).MeasureStore(t.Context(), &meshv1.MeasureStoreRequest{Tenant: tenant})).GetEngagements()
}

func forgetsWhatHasClosed(t *testing.T, c *cluster, l *running) {
	closed, open := c.job(t, "closing"), c.job(t, "closing")
	closed.fill(l)
	open.fill(l)
	closed.save(firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED)
	testenv.Eventually(t, func() error {
		closed.evidence("") // A flush starts a sweep.
		if left := measure(t, l, "closing"); len(left) != 1 || left[open.name].GetRecords() != 3 {
			return fmt.Errorf("it has %v", left)
		}
		return nil
	})
}

func purges(t *testing.T, c *cluster, l *running, place database.Place) {
	const tenant = "zebracorp"
	gone, kept := c.job(t, tenant), c.job(t, "zebra")
	lease := gone.fill(l).GetLease()
	kept.fill(l)
	before := measure(t, l, tenant)
	if stored := before[gone.name]; len(before) != 1 || stored.GetRecords() != 3 || stored.GetBytes() < 45_000 || stored.GetBytes() > 50_000 {
		t.Errorf("it measures %v", before)
	}
	left := func() int {
		count := bytes.Count(dump(t, l), []byte(tenant))
		for _, file := range must(filepath.Glob(filepath.Join(place.Dir, "*"))) {
			count += bytes.Count(must(os.ReadFile(file)), []byte(tenant))
		}
		return count
	}
	if left() == 0 {
		t.Fatal("the tenant's bytes cannot be seen even before")
	}
	for range 2 {
		must(meshv1.NewStoreServiceClient(l).PurgeStore(t.Context(), &meshv1.PurgeStoreRequest{Tenant: tenant}))
	}

	// Its record is still in etcd, as it would be for a listener that is behind.
	_, errPost := gone.post(l, "x", "late", tenant)
	_, errMint := gone.mint(l, false)
	for _, err := range []error{errPost, errMint, gone.putRoutes(l)} {
		contains(t, err, "has been purged")
	}
	equal(t, "a late callback", gone.callBack(l, "late.test", "/"+tenant, ""), 404)
	equal(t, "what is left", fmt.Sprint(left(), measure(t, l, tenant)), "0 map[]")
	equal(t, "another tenant's", fmt.Sprint(kept.messages(l, ""), measure(t, l, "zebra")[kept.name].GetRecords()), "[1:zebra] 3")
	_, err := firebreakv1.NewCallbackServiceClient(l).CreateCallbackName(kept.as("x"), &firebreakv1.CreateCallbackNameRequest{Engagement: kept.name, Port: lease.GetPort()})
	contains(t, err, "or was lately")
}

func dump(t *testing.T, l *running) (all []byte) {
	stream := must(meshv1.NewStoreServiceClient(l).DumpStore(t.Context(), &meshv1.DumpStoreRequest{}))
	testenv.Check(t, rpc.Relay(stream.Recv, func(piece *meshv1.DumpStoreResponse) error {
		all = append(all, piece.GetData()...)
		return nil
	}))
	return all
}

func load(t *testing.T, l *running, data []byte) error {
	stream := must(meshv1.NewStoreServiceClient(l).LoadStore(t.Context()))
	for piece := range slices.Chunk(data, 10_000) {
		if err := stream.Send(&meshv1.LoadStoreRequest{Data: piece}); errors.Is(err, io.EOF) {
			break
		}
	}
	_, err := stream.CloseAndRecv()
	return err
}

func movesByDump(t *testing.T, c *cluster, from, to database.Place) {
	var data []byte
	var name *firebreakv1.CallbackName
	j := c.job(t, "moving")
	t.Run("out", func(t *testing.T) {
		l := c.start(t, from, nil)
		name, data = j.fill(l), dump(t, l)
	})
	t.Run("after a part", func(t *testing.T) {
		l := c.start(t, storetest.SQLite(t), nil)
		testenv.Check(t, j.putRoutes(l))
		equal(t, "the code", status.Code(load(t, l, data)), codes.DataLoss)
	})
	l := c.start(t, to, nil)
	contains(t, load(t, l, data[:len(data)-1]), "cut short")
	contains(t, load(t, l, append(slices.Clone(data), 0)), "goes on after its end")
	equal(t, "after dumps that were refused", measure(t, l, j.tenant), "map[]")
	testenv.Check(t, load(t, l, data))
	contains(t, load(t, l, data), "not empty")

	must(j.post(l, "x", "t", "after"))
	must(c.job(t, "new").post(l, "x", "t", "on a new board"))
	j.callBack(l, name.GetHost(), "/after", "")
	page := must(j.callbacks(l, &firebreakv1.ReadCallbacksRequest{Name: name.GetId()}))
	equal(t, "what it has", fmt.Sprint(j.messages(l, ""), len(page.GetCallbacks()), " ", j.askVirtual(l)), "[1:moving 2:after] 2 202 moving")
}
