package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	batchEvents  = 2000
	ingestSample = 100_000
	// rareEvent is the number of the one event that has a word of its own, near the start of each log.
	rareEvent = 5000
)

// A feeder sends a monitor made-up events, as a proxy's spool would. They are fakes, for scale.
type feeder struct {
	monitor *lab.Service
	client  *firebreak.Client
	ingest  meshv1.IngestServiceClient
	sent    map[string]uint64
}

func (r *rig) withFeeder(ctx context.Context, measure func(*feeder) (figure, error)) (figure, error) {
	return r.withCluster(ctx, func(cluster *lab.Cluster, client *firebreak.Client) (figure, error) {
		f := &feeder{monitor: cluster.Service(pki.Monitor, cluster.Machines[0].Name), client: client, sent: map[string]uint64{}}
		creds, err := pki.Load(cluster.Service(pki.Proxy, "host1").Config.Dir)
		if err != nil {
			return figure{}, err
		}
		conn, err := grpc.NewClient("passthrough:///"+f.monitor.Config.Listen,
			grpc.WithContextDialer(f.monitor.Machine.Dial), grpc.WithTransportCredentials(credentials.NewTLS(creds.Client(pki.Monitor))))
		if err != nil {
			return figure{}, err
		}
		defer conn.Close()
		f.ingest = meshv1.NewIngestServiceClient(conn)
		return measure(f)
	})
}

// madeUp is the nth event of a long run of short connections in scope. Eight sandboxes work at a time, and now and then one strays.
func madeUp(n uint64) *firebreakv1.Event {
	flow := &firebreakv1.FlowDetail{Protocol: "tcp"}
	e := &firebreakv1.Event{
		Kind: "flow", Time: timestamppb.Now(), Witness: firebreakv1.Witness_WITNESS_HOST, Branch: "main", Sandbox: fmt.Sprintf("sb-%012d", n/50_000*8+n/2%8),
		Verdict: "allow", Channel: "target", Reason: "in scope: 198.51.100.0/28", PolicyVersion: 1, Count: 1,
		Destination: fmt.Sprintf("198.51.100.%d:%d", 1+n/2%14, 1+n/28%65535), Detail: &firebreakv1.Event_Flow{Flow: flow},
	}
	switch {
	case n == rareEvent:
		e.Kind, e.Verdict, e.Channel, e.Reason, e.Destination = "command.start", "", "", "", ""
		e.Detail = &firebreakv1.Event_Command{Command: &firebreakv1.CommandDetail{Argv: []string{"needle"}}}
	case n%4999 == 0:
		e.Verdict, e.Channel, e.Reason, e.Destination = "deny", "internet", "not in scope", "198.51.100.17:80"
	case n%2 == 1:
		e.Kind, flow.Outcome, flow.BytesSent, flow.BytesReceived = "flow.end", "closed", 80, 1200
	}
	return e
}

func madeUpBatches(after, count uint64) (batches [][]*firebreakv1.Event) {
	for n := range count {
		if n%batchEvents == 0 {
			batches = append(batches, nil)
		}
		batches[len(batches)-1] = append(batches[len(batches)-1], madeUp(after+n+1))
	}
	return batches
}

func (f *feeder) send(ctx context.Context, name string, batches [][]*firebreakv1.Event) error {
	for _, events := range batches {
		req := &meshv1.IngestRequest{Tenant: "default", Engagement: name, Stream: "bench", FirstSequence: f.sent[name] + 1, Events: events}
		if _, err := f.ingest.Ingest(ctx, req); err != nil {
			return err
		}
		f.sent[name] += uint64(len(events))
	}
	// This returns once the index has them all.
	_, err := f.client.Evidence.ListDestinations(ctx, &firebreakv1.ListDestinationsRequest{Engagement: name, PageSize: 1})
	return err
}

// ingest is events a second until they are judged, signed and indexed, beside the same events put in a plain table.
func (r *rig) ingest(ctx context.Context) (figure, error) {
	plain, err := database.Open(ctx, filepath.Join(r.dir, "plain.db"), "CREATE TABLE events (id INTEGER PRIMARY KEY, event BLOB NOT NULL);")
	if err != nil {
		return figure{}, err
	}
	defer plain.Close()
	return r.withFeeder(ctx, func(f *feeder) (figure, error) {
		rate := func(store func([][]*firebreakv1.Event) error) sample {
			return func() (float64, error) {
				batches := madeUpBatches(f.sent[engagement], ingestSample)
				began := time.Now()
				err := store(batches)
				return ingestSample / time.Since(began).Seconds(), err
			}
		}
		return compare(r.fewRounds(),
			rate(func(batches [][]*firebreakv1.Event) error { return f.send(ctx, engagement, batches) }),
			rate(func(batches [][]*firebreakv1.Event) (err error) {
				for _, events := range batches {
					err = errors.Join(err, plain.Transact(ctx, func(tx *sql.Tx) error { return insert(context.WithoutCancel(ctx), tx, events) }))
				}
				return err
			}))
	})
}

func insert(ctx context.Context, tx *sql.Tx, events []*firebreakv1.Event) error {
	statement, err := tx.PrepareContext(ctx, "INSERT INTO events (event) VALUES (?)")
	if err != nil {
		return err
	}
	defer statement.Close()
	for _, e := range events {
		data, err := proto.Marshal(e)
		if err == nil {
			_, err = statement.ExecContext(ctx, data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// askAround runs the queries of an operator at the console, and checks how many events each finds.
func (f *feeder) askAround(ctx context.Context, name string) error {
	for _, q := range []struct {
		*firebreakv1.QueryEventsRequest
		want int
	}{
		{&firebreakv1.QueryEventsRequest{}, 100},
		{&firebreakv1.QueryEventsRequest{BeforeId: f.sent[name] / 2}, 100},
		{&firebreakv1.QueryEventsRequest{Sandbox: madeUp(rareEvent).GetSandbox()}, 100},
		{&firebreakv1.QueryEventsRequest{Verdicts: []string{"deny"}}, 100},
		{&firebreakv1.QueryEventsRequest{Kinds: []string{"command"}}, 1},
		{&firebreakv1.QueryEventsRequest{Search: "198.51.100.17", Kinds: []string{"flow"}}, 100},
		{&firebreakv1.QueryEventsRequest{Search: "needle"}, 1},
		{&firebreakv1.QueryEventsRequest{Search: "nowhere"}, 0},
	} {
		q.Engagement = name
		page, err := f.client.Evidence.QueryEvents(ctx, q.QueryEventsRequest)
		if err != nil || len(page.GetEvents()) != q.want {
			return errors.Join(err, fmt.Errorf("%v found %d events, and should find %d", q.QueryEventsRequest, len(page.GetEvents()), q.want))
		}
	}
	return nil
}

// grow fills a new engagement's log, and returns the most memory that the monitor then takes for queries.
func (f *feeder) grow(ctx context.Context, name string, size uint64) (float64, error) {
	if _, err := f.client.CreateEngagement(ctx, "bench", strings.Replace(engagementFile, engagement, name, 1)); err != nil {
		return 0, err
	}
	for f.sent[name] < size {
		if err := f.send(ctx, name, madeUpBatches(f.sent[name], ingestSample)); err != nil {
			return 0, err
		}
	}
	return peakMemory(f.monitor.PID(), func() (err error) {
		for range 10 {
			err = errors.Join(err, f.askAround(ctx, name))
		}
		return err
	})
}

// timelines compares a log of ten million events with one of a million, for time and for memory.
func (r *rig) timelines(ctx context.Context) (_ [2]figure, err error) {
	var long, short float64
	took, err := r.withFeeder(ctx, func(f *feeder) (figure, error) {
		if short, err = f.grow(ctx, "short", 1_000_000); err != nil {
			return figure{}, err
		}
		log.Print("  filling a log with ten million events")
		if long, err = f.grow(ctx, "long", 10_000_000); err != nil {
			return figure{}, err
		}
		ask := func(name string) sample {
			return timed(func() (func() error, error) { return nil, f.askAround(ctx, name) })
		}
		return compare(r.rounds, ask("long"), ask("short"))
	})
	return [2]figure{took, once(long, short)}, err
}
