package mcpserver

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (s *Server) addFileTools() {
	add(s, "read_file", reads, "Read a file in a sandbox. If more is true, call again with offset set to next_offset. "+
		"To search a large file, exec grep instead.", s.readFile)
	add(s, "write_file", destroys, "Create or replace a file in a sandbox, of up to about 3 MB. Missing directories are made. "+
		"To move, remove or chmod one, use exec.", s.writeFile)
	add(s, "list_files", reads, "List a directory in a sandbox, by name, with each entry's type, size and mode.", s.listFiles)
}

type pathInput struct {
	sandboxInput
	Path string `json:"path" jsonschema:"A path inside the sandbox. A relative one starts at the user's home."`
	User string `json:"user,omitempty" jsonschema:"Who reads or writes; root by default."`
}

func (in pathInput) path() firebreak.Path {
	return firebreak.Path{Sandbox: in.Sandbox, Path: in.Path, User: in.User}
}

type offsetInput struct {
	Offset uint64 `json:"offset,omitempty" jsonschema:"The byte to start at."`
	view
}

type readInput struct {
	pathInput
	offsetInput
}

func (s *Server) readFile(ctx context.Context, in readInput) (piece, error) {
	w := &window{skip: in.Offset, want: in.needs()} // The API reads a file only from its start.
	_, err := s.client.ReadFile(ctx, in.path(), w)
	size := w.seen
	switch {
	case errors.Is(err, errEnough):
		entry, _ := s.client.StatFile(ctx, in.path(), true) // What has been seen is a lower bound, as for a file in /proc.
		size = max(size, entry.GetSize())
	case err != nil:
		return piece{}, err
	case in.Offset > size:
		return piece{}, errPastEnd("offset", in.Offset, size)
	}
	return in.cut(w.data, in.Offset, size, false), nil
}

type writeInput struct {
	pathInput
	Content string `json:"content" jsonschema:"All that the file is to hold."`
	Base64  bool   `json:"base64,omitempty" jsonschema:"The content is in base64."`
}

type written struct {
	Size   uint64 `json:"size"`
	SHA256 string `json:"sha256"`
}

func (s *Server) writeFile(ctx context.Context, in writeInput) (_ written, err error) {
	data := []byte(in.Content)
	if in.Base64 {
		if data, err = base64.StdEncoding.DecodeString(in.Content); err != nil {
			return written{}, fmt.Errorf("content: %w", err)
		}
	}
	reply, err := s.client.WriteFile(ctx, in.path(), bytes.NewReader(data))
	return written{reply.GetSize(), reply.GetSha256()}, err
}

type entry struct {
	Name   string `json:"name"`
	Type   string `json:"type" jsonschema:"file, directory, symlink or other."`
	Size   uint64 `json:"size"`
	Mode   string `json:"mode"`
	Target string `json:"target,omitempty"`
}

type entries struct {
	Entries       []entry `json:"entries"`
	NextPageToken string  `json:"next_page_token,omitempty"`
}

type directoryInput struct {
	pathInput
	pageInput
}

func (s *Server) listFiles(ctx context.Context, in directoryInput) (entries, error) {
	reply, err := s.client.Files.ListFiles(ctx, &firebreakv1.ListFilesRequest{Sandbox: in.Sandbox, Path: in.Path, User: in.User, PageSize: listSize, PageToken: in.PageToken})
	return entries{each(reply.GetEntries(), func(e *firebreakv1.FileEntry) entry {
		return entry{line(string(e.GetName())), word(e.GetType()), e.GetSize(), fmt.Sprintf("%04o", e.GetMode()), line(string(e.GetTarget()))}
	}), reply.GetNextPageToken()}, err
}
