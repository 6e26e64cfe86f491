package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	defaultPage          = 100
	maxName, maxLinkSize = 255, 4096
	// A guest could list for ever. Each page counts as at least minPageBytes.
	maxListingBytes, minPageBytes = 128 << 20, 1 << 10
)

// look asks the guest about its files. Like ReadFile it works after the engagement has expired. It changes
// nothing and takes no content out, so it is not recorded.
func (s *Sandbox) look(ctx context.Context, ask func(context.Context) error) error {
	if err := s.Halted(); err != nil {
		return err
	}
	t, done := s.newTransfer(ctx, nil)
	defer done()
	defer s.whileReading(t)()
	if _, err := s.Clock().Running(t.ctx); err != nil {
		return err
	}
	return t.withGuest(func() error { return ask(t.ctx) })
}

// alter has the guest change its files, once that is in the evidence.
func (s *Sandbox) alter(ctx context.Context, kind, actor string, detail *firebreakv1.FileDetail, ask func(context.Context) error) error {
	if err := s.Patiently(ctx, s.Frozen); err != nil {
		return err
	}
	return s.transfer(ctx, kind, actor, detail, func(t *transfer) error {
		t.hash = nil
		return t.withGuest(func() error { return ask(t.ctx) })
	})
}

// ListFiles returns a page of a directory.
func (s *Sandbox) ListFiles(ctx context.Context, req *firebreakv1.ListFilesRequest) (*firebreakv1.ListFilesResponse, error) {
	token, err := base64.RawURLEncoding.DecodeString(req.GetPageToken())
	listed, n := binary.Uvarint(token)
	if err != nil || n < 0 || listed > maxListingBytes {
		return nil, status.Error(codes.InvalidArgument, "the page token is not one that a page had")
	}
	ask := &guestv1.ListRequest{Path: req.GetPath(), User: req.GetUser(), After: token[n:], Limit: cmp.Or(req.GetPageSize(), defaultPage)}
	var reply *guestv1.ListResponse
	if err := s.look(ctx, func(ctx context.Context) (err error) { reply, err = s.Agent().List(ctx, ask); return err }); err != nil {
		return nil, err
	}
	return pageOf(ask, reply, listed)
}

// pageOf checks that names only go forward, and that none could lead a client out of the directory. Its token has
// how much has been listed, and then the last name.
func pageOf(ask *guestv1.ListRequest, reply *guestv1.ListResponse, listed uint64) (*firebreakv1.ListFilesResponse, error) {
	page, last := &firebreakv1.ListFilesResponse{}, ask.GetAfter()
	for _, entry := range reply.GetEntries() {
		name := entry.GetName()
		if bytes.Compare(name, last) <= 0 || len(name) > maxName || bytes.ContainsAny(name, "/\x00") || string(name) == "." || string(name) == ".." {
			return nil, errOutOfTurn
		}
		page.Entries, last = append(page.Entries, entryOf(entry)), name
	}
	next := reply.GetNext()
	if len(page.GetEntries()) > int(ask.GetLimit()) || len(next) > maxName || (len(next) > 0 && (bytes.Compare(next, last) < 0 || bytes.Equal(next, ask.GetAfter()))) {
		return nil, errOutOfTurn
	}
	if listed += uint64(max(proto.Size(page), minPageBytes)); listed > maxListingBytes {
		return nil, status.Errorf(codes.ResourceExhausted, "the listing is over its limit of %d MiB; run ls or find instead", maxListingBytes>>20)
	}
	if len(next) > 0 {
		page.NextPageToken = base64.RawURLEncoding.EncodeToString(append(binary.AppendUvarint(nil, listed), next...))
	}
	return page, nil
}

var fileTypes = map[uint32]firebreakv1.FileType{
	unix.S_IFREG: firebreakv1.FileType_FILE_TYPE_FILE,
	unix.S_IFDIR: firebreakv1.FileType_FILE_TYPE_DIRECTORY,
	unix.S_IFLNK: firebreakv1.FileType_FILE_TYPE_SYMLINK,
}

func entryOf(e *guestv1.Entry) *firebreakv1.FileEntry {
	entry := &firebreakv1.FileEntry{
		Name: e.GetName()[:min(len(e.GetName()), maxName)], Type: cmp.Or(fileTypes[e.GetMode()&unix.S_IFMT], firebreakv1.FileType_FILE_TYPE_OTHER),
		Size: e.GetSize(), Mode: e.GetMode() & 0o7777, Uid: e.GetUid(), Gid: e.GetGid(), Target: e.GetTarget()[:min(len(e.GetTarget()), maxLinkSize)],
	}
	if at := (&timestamppb.Timestamp{Seconds: e.GetModifySeconds(), Nanos: int32(e.GetModifyNanos())}); at.IsValid() {
		entry.ModifyTime = at
	}
	return entry
}

// StatFile describes one path.
func (s *Sandbox) StatFile(ctx context.Context, req *firebreakv1.StatFileRequest) (*firebreakv1.FileEntry, error) {
	var reply *guestv1.StatResponse
	err := s.look(ctx, func(ctx context.Context) (err error) {
		reply, err = s.Agent().Stat(ctx, &guestv1.StatRequest{Path: req.GetPath(), User: req.GetUser(), Follow: req.GetFollowLinks()})
		return err
	})
	return entryOf(reply.GetEntry()), err
}

// MoveFile renames a path.
func (s *Sandbox) MoveFile(ctx context.Context, actor string, req *firebreakv1.MoveFileRequest) error {
	detail := &firebreakv1.FileDetail{Path: req.GetPath(), User: req.GetUser(), Destination: req.GetDestination()}
	return s.alter(ctx, "file.move", actor, detail, func(ctx context.Context) error {
		_, err := s.Agent().Move(ctx, &guestv1.MoveRequest{Path: req.GetPath(), User: req.GetUser(), Destination: req.GetDestination()})
		return err
	})
}

// RemoveFile removes a path.
func (s *Sandbox) RemoveFile(ctx context.Context, actor string, req *firebreakv1.RemoveFileRequest) error {
	detail := &firebreakv1.FileDetail{Path: req.GetPath(), User: req.GetUser(), Directory: req.GetRecursive()}
	return s.alter(ctx, "file.remove", actor, detail, func(ctx context.Context) error {
		_, err := s.Agent().Remove(ctx, &guestv1.RemoveRequest{Path: req.GetPath(), User: req.GetUser(), Recursive: req.GetRecursive()})
		if req.GetAllowMissing() && status.Code(err) == codes.NotFound {
			return nil
		}
		return err
	})
}
