package snapshot

import (
	"cmp"
	"context"
	"crypto/sha256"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	transferWorkers = 4
	askTimeout      = 30 * time.Second
	// askPatience is how long hosts that cannot be reached are tried for.
	askPatience = 30 * time.Second
	// maxCorrupt is how often a host may send the wrong bytes for one request.
	maxCorrupt = 3
)

var errCorrupt = status.Error(codes.DataLoss, "what it sent does not match its hash")

// A want is a chunk, and each place where it goes.
type want struct {
	hash   sum
	places []place
}

func (w *want) length() int64 { return w.places[0].length() }

// wantsOf divides the files' chunks into batches, in the same way on every host.
func wantsOf(files []*meshv1.File) (batches [][]*want) {
	byHash := map[sum]*want{}
	size := int64(batchBytes)
	for _, file := range files {
		if file.GetName() == ImageFile { // In object storage it is a part of its own.
			size = batchBytes
		}
		for _, chunk := range file.GetChunks() {
			hash, at := sum(chunk.GetSha256()), placeOf(file, chunk)
			if w := byHash[hash]; w != nil && w.length() == at.length() {
				w.places = append(w.places, at)
				continue
			}
			if size += at.length(); size > batchBytes || len(batches[len(batches)-1]) == batchChunks {
				batches, size = append(batches, nil), at.length()
			}
			byHash[hash] = &want{hash, []place{at}}
			batches[len(batches)-1] = append(batches[len(batches)-1], byHash[hash])
		}
	}
	return batches
}

// fill gets every chunk: this host's share first, so that no fellow waits for it.
func (p *pull) fill(ctx context.Context, batches [][]*want, kin []*Snapshot, resumed bool) error {
	workers, ctx := errgroup.WithContext(ctx)
	workers.SetLimit(transferWorkers)
	for _, own := range []bool{true, false} {
		for i, batch := range batches {
			var owner Peer
			if fellows := p.source.Fellows; len(fellows) > 0 {
				owner = fellows[i%len(fellows)]
			}
			if (owner.Client == nil) != own {
				continue
			}
			workers.Go(func() error {
				missing, err := p.findLocally(ctx, batch, kin, resumed)
				if err != nil || len(missing) == 0 {
					return err
				}
				return p.fetch(ctx, missing, owner)
			})
		}
	}
	return workers.Wait()
}

// accept is the only way in which a chunk gets into a snapshot, wherever it came from.
func (p *pull) accept(w *want, data []byte) (good bool, err error) {
	if int64(len(data)) != w.length() || sha256.Sum256(data) != w.hash {
		return false, nil
	}
	n := p.snapshot.Load()
	for _, at := range w.places {
		if err := at.write(n.dir, data); err != nil {
			return false, err
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.places[w.hash] = w.places[0]
	return true, nil
}

// findLocally takes what an interrupted pull had written, or another snapshot has.
func (p *pull) findLocally(ctx context.Context, batch []*want, kin []*Snapshot, resumed bool) (missing []*want, err error) {
	defer p.store.arrived.Notify()
	buffer := make([]byte, 0, regionSize)
	for _, w := range batch {
		good := false
		if resumed {
			data, _ := w.places[0].readIn(p.snapshot.Load().dir, buffer)
			good, err = p.accept(w, data)
		}
		for i := 0; i < len(kin) && !good && err == nil; i++ {
			data, _ := kin[i].readChunk(w.hash, buffer)
			good, err = p.accept(w, data)
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return nil, err
		}
		if !good {
			missing = append(missing, w)
		}
	}
	return missing, nil
}

// fetch asks the fellow whose share it is, then the holders, any other fellow, and object storage.
func (p *pull) fetch(ctx context.Context, missing []*want, owner Peer) error {
	var failed error // Ours, which no other host can mend.
	get := func(ctx context.Context, from Peer, patient bool) error {
		req := &meshv1.ReadChunksRequest{Tenant: p.source.Tenant, Id: p.source.Ref.GetId(), Wait: patient}
		for _, w := range missing {
			req.Sha256 = append(req.Sha256, w.hash[:])
		}
		reply, err := from.Client.ReadChunks(ctx, req)
		if err != nil {
			return err
		}
		p.count(from, len(reply.GetData()))
		data, _ := decompressor().DecodeAll(reply.GetData(), nil) // What is damaged fails its hash.
		missing = slices.DeleteFunc(missing, func(w *want) bool {
			piece := data[:min(int64(len(data)), w.length())]
			data = data[len(piece):]
			good, err := p.accept(w, piece)
			failed = cmp.Or(failed, err)
			return good
		})
		p.store.arrived.Notify()
		fault.Point("transfer.receiving")
		if len(missing) > 0 && failed == nil {
			slog.Warn("a host sent corrupt chunks; asking again", "host", from.Name, "snapshot", req.GetId(), "chunks", len(missing))
			return errCorrupt
		}
		return nil
	}

	p.mu.Lock()
	reliable := owner.Client != nil && !p.tardy[owner.Name]
	p.mu.Unlock()
	if reliable {
		bounded, cancel := context.WithTimeout(ctx, pullChunkWait+time.Second)
		err := get(bounded, owner, true)
		if cancel(); err == nil {
			return failed
		}
		p.mu.Lock()
		p.tardy[owner.Name] = true
		p.mu.Unlock()
	}
	err := p.askOrLoad(ctx, append(shuffled(p.source.Holders), p.source.Fellows...),
		func(ctx context.Context, from Peer) error { return get(ctx, from, false) }, func() error { return p.loadChunks(ctx, missing) })
	return cmp.Or(failed, err)
}

func shuffled(peers []Peer) []Peer {
	peers = slices.Clone(peers)
	rand.Shuffle(len(peers), func(i, j int) { peers[i], peers[j] = peers[j], peers[i] })
	return peers
}

// ask tries each host in turn, round after round, until one has answered well or none is left.
func (p *pull) ask(ctx context.Context, peers []Peer, patience time.Duration, try func(context.Context, Peer) error) error {
	peers = slices.DeleteFunc(slices.Clone(peers), func(peer Peer) bool { return peer.Client == nil })
	failure := status.Errorf(codes.Unavailable, "no host that is up has the snapshot %q", p.source.Ref.GetId())
	corrupt := map[string]int{}
	for began, pause := time.Now(), 20*time.Millisecond; len(peers) > 0; pause = min(2*pause, time.Second) {
		var again []Peer
		for _, from := range peers {
			bounded, cancel := context.WithTimeout(ctx, askTimeout)
			err := try(bounded, from)
			if cancel(); err == nil {
				return nil
			}
			code := status.Code(err)
			if code == codes.DataLoss {
				corrupt[from.Name]++
			}
			if code != codes.NotFound {
				if code != codes.DataLoss {
					code = codes.Unavailable
				}
				failure = status.Errorf(code, "getting the snapshot %q from %s: %s", p.source.Ref.GetId(), from.Name, status.Convert(err).Message())
				if corrupt[from.Name] < maxCorrupt {
					again = append(again, from)
				}
			}
		}
		if peers = again; time.Since(began) >= patience || !wait.Sleep(ctx, pause) {
			break
		}
	}
	return failure
}
