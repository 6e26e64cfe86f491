package firebreak

import (
	"context"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// ListFiles yields a directory's entries, by name.
func (c *Client) ListFiles(ctx context.Context, dir Path) iter.Seq2[*firebreakv1.FileEntry, error] {
	return pages(func(token string) ([]*firebreakv1.FileEntry, string, error) {
		reply, err := c.Files.ListFiles(ctx, &firebreakv1.ListFilesRequest{Sandbox: dir.Sandbox, Path: dir.Path, User: dir.User, PageSize: 1000, PageToken: token})
		return reply.GetEntries(), reply.GetNextPageToken(), err
	})
}

// StatFile describes a path. With follow, a symbolic link stands for what it leads to.
func (c *Client) StatFile(ctx context.Context, at Path, follow bool) (*firebreakv1.FileEntry, error) {
	reply, err := c.Files.StatFile(ctx, &firebreakv1.StatFileRequest{Sandbox: at.Sandbox, Path: at.Path, User: at.User, FollowLinks: follow})
	return reply.GetEntry(), err
}

// MoveFile gives a file or directory a new path in the same sandbox.
func (c *Client) MoveFile(ctx context.Context, from Path, to string) error {
	_, err := c.Files.MoveFile(ctx, &firebreakv1.MoveFileRequest{Sandbox: from.Sandbox, Path: from.Path, User: from.User, Destination: to})
	return err
}

// RemoveFile removes a file, a link or an empty directory.
func (c *Client) RemoveFile(ctx context.Context, at Path) error {
	_, err := c.Files.RemoveFile(ctx, &firebreakv1.RemoveFileRequest{Sandbox: at.Sandbox, Path: at.Path, User: at.User})
	return err
}

// RemoveAll removes a path with all that is in it. A missing one is no error.
func (c *Client) RemoveAll(ctx context.Context, at Path) error {
	_, err := c.Files.RemoveFile(ctx, &firebreakv1.RemoveFileRequest{Sandbox: at.Sandbox, Path: at.Path, User: at.User, Recursive: true, AllowMissing: true})
	return err
}
