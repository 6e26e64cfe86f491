package sandbox

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// guestPatience is how long a transfer waits for the guest's next step.
const guestPatience = time.Minute

var errGuestSilent = status.Error(codes.Unavailable, "the sandbox's agent stopped answering")

// A transfer is one file or directory on its way in or out. Its size and hash are taken here,
// outside the guest.
type transfer struct {
	ctx    context.Context //nolint:containedctx // Ends with the call, the sandbox or our patience.
	cancel context.CancelCauseFunc
	detail *firebreakv1.FileDetail
	hash   hash.Hash // Nil if no content passes.
	clock  *wait.Clock
}

func (s *Sandbox) newTransfer(ctx context.Context, detail *firebreakv1.FileDetail) (t *transfer, done func()) {
	t = &transfer{detail: detail, hash: sha256.New(), clock: s.Clock()}
	t.ctx, t.cancel = context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.ctx, func() { t.cancel(context.Cause(s.ctx)) })
	return t, func() {
		stop()
		t.cancel(nil)
	}
}

// transfer records the start of a transfer, runs it, and records its end.
func (s *Sandbox) transfer(ctx context.Context, kind, actor string, detail *firebreakv1.FileDetail, run func(*transfer) error) error {
	s.busy.RLock()
	defer s.busy.RUnlock()
	if err := context.Cause(s.ctx); err != nil {
		return err
	}
	event := func(kind string) *firebreakv1.Event {
		return &firebreakv1.Event{Kind: kind, Actor: actor, Detail: &firebreakv1.Event_File{File: detail}}
	}
	if err := s.Commit(ctx, event(kind+".start")); err != nil {
		return err
	}
	t, done := s.newTransfer(ctx, detail)
	defer done()

	err := run(t)
	if t.hash != nil {
		detail.Sha256 = hex.EncodeToString(t.hash.Sum(nil))
	}
	end := event(kind + ".end")
	if err != nil {
		end.Reason = status.Convert(err).Message()
	}
	s.Append(end)
	return err
}

func (t *transfer) count(data []byte) {
	t.hash.Write(data)
	t.detail.Size += uint64(len(data))
}

// withGuest times one step of the guest's. It returns io.EOF as it is.
func (t *transfer) withGuest(step func() error) error {
	defer t.clock.AfterFunc(t.ctx, guestPatience, func() { t.cancel(errGuestSilent) })()
	err := step()
	switch {
	case err == nil || errors.Is(err, io.EOF):
		return err
	case t.ctx.Err() != nil:
		return context.Cause(t.ctx)
	}
	return machine.GuestError(err)
}

// withClient waits for one step of the client's, but not beyond the sandbox's end.
func (t *transfer) withClient(step func() error) error {
	done := make(chan error, 1)
	go func() { done <- step() }() // Ends when the call does.
	select {
	case err := <-done:
		return err
	case <-t.ctx.Done():
		return context.Cause(t.ctx)
	}
}

// WriteFile puts what next returns, until io.EOF, in the guest.
func (s *Sandbox) WriteFile(ctx context.Context, actor string, header *firebreakv1.WriteFileHeader, next func() ([]byte, error)) (*firebreakv1.WriteFileResponse, error) {
	if err := s.Patiently(ctx, s.Frozen); err != nil {
		return nil, err
	}
	detail := &firebreakv1.FileDetail{Path: header.GetPath(), Name: header.GetName(), User: header.GetUser(), Directory: header.GetDirectory()}
	err := s.transfer(ctx, "file.write", actor, detail, func(t *transfer) error {
		var guest guestv1.GuestService_WriteClient
		err := t.withGuest(func() (err error) {
			if guest, err = s.Agent().Write(t.ctx); err != nil {
				return err
			}
			return guest.Send(&guestv1.WriteRequest{Item: &guestv1.WriteRequest_Header{Header: &guestv1.WriteHeader{
				Path: header.GetPath(), User: header.GetUser(), Mode: header.GetMode(), Directory: header.GetDirectory(), Name: header.GetName(),
			}}})
		})
		toGuest := chunk.Writer(func(data []byte) error {
			t.count(data)
			return t.withGuest(func() error { return guest.Send(&guestv1.WriteRequest{Item: &guestv1.WriteRequest_Data{Data: data}}) })
		})
		for err == nil {
			var data []byte
			if err = t.withClient(func() (err error) { data, err = next(); return err }); err == nil {
				_, err = toGuest.Write(data)
			}
		}
		// From the client, io.EOF is the end of the data; from the guest, a sign to read its error.
		if !errors.Is(err, io.EOF) {
			return err
		}
		return t.withGuest(func() error { _, err := guest.CloseAndRecv(); return err })
	})
	return &firebreakv1.WriteFileResponse{Size: detail.GetSize(), Sha256: detail.GetSha256()}, err
}

// ReadFile sends a file or directory out of the guest.
func (s *Sandbox) ReadFile(ctx context.Context, actor string, req *firebreakv1.ReadFileRequest, send func(*firebreakv1.ReadFileResponse) error) error {
	if err := s.Halted(); err != nil { // Its kernel and its agent would have to run.
		return err
	}
	detail := &firebreakv1.FileDetail{Path: req.GetPath(), User: req.GetUser()}
	// A guest could send for ever, but no file of its own is larger than its disk, image and memory.
	limit := uint64(s.record.GetTemplate().GetDiskMib()+s.record.GetTemplate().GetMemoryMib())<<20 + s.machine.ImageBytes()
	return s.transfer(ctx, "file.read", actor, detail, func(t *transfer) error {
		defer s.whileReading(t)()
		if _, err := s.Clock().Running(t.ctx); err != nil {
			return err
		}
		var guest guestv1.GuestService_ReadClient
		var reply *guestv1.ReadResponse
		receive := func() (err error) { reply, err = guest.Recv(); return err }
		err := t.withGuest(func() (err error) {
			if guest, err = s.Agent().Read(t.ctx, &guestv1.ReadRequest{Path: req.GetPath(), User: req.GetUser(), AllowDirectory: req.GetAllowDirectory()}); err != nil {
				return err
			}
			return receive()
		})
		info := reply.GetInfo()
		if errors.Is(err, io.EOF) || (err == nil && (info == nil || (info.GetDirectory() && !req.GetAllowDirectory()))) {
			err = errOutOfTurn
		}
		if err != nil {
			return err
		}
		detail.Directory = info.GetDirectory()
		message := &firebreakv1.ReadFileResponse{Item: &firebreakv1.ReadFileResponse_Info{Info: &firebreakv1.FileInfo{Directory: info.GetDirectory(), Mode: info.GetMode() & 0o777}}}
		for {
			if err := t.withClient(func() error { return send(message) }); err != nil {
				return err
			}
			if err := t.withGuest(receive); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			if t.count(reply.GetData()); len(reply.GetData()) == 0 {
				return errOutOfTurn
			} else if detail.GetSize() > limit {
				return status.Errorf(codes.ResourceExhausted, "the sandbox sent more than the %d MiB that it can hold", limit>>20)
			}
			message = &firebreakv1.ReadFileResponse{Item: &firebreakv1.ReadFileResponse_Data{Data: reply.GetData()}}
		}
	})
}

var errOutOfTurn = status.Error(codes.Unavailable, "the sandbox's agent answered out of turn")
