package firebreak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
)

// A Backup describes a file that BackUp wrote.
type Backup struct {
	ID   string
	Time time.Time
	// Notices, from BackUp alone, say what it may lack.
	Notices []string
}

// BackUp writes a backup of the whole cluster, encrypted with a passphrase of at least 12 bytes that never
// leaves this process. After an error, what was written is no backup.
func (c *Client) BackUp(ctx context.Context, to io.Writer, passphrase []byte) (*Backup, error) {
	file, err := backup.Encrypt(to, passphrase)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Upkeep.BackUp(ctx, &firebreakv1.BackUpRequest{})
	if err != nil {
		return nil, err
	}
	var notices []string
	header, err := backup.Check(io.TeeReader(backup.Receiver(func() (*firebreakv1.BackUpResponse, error) {
		reply, err := stream.Recv()
		notices = append(notices, reply.GetNotices()...)
		return reply, err
	}), file))
	if err != nil {
		return nil, err
	}
	return &Backup{header.GetId(), header.GetCreateTime().AsTime(), notices}, file.Close()
}

// CheckBackup reads all of a backup's file, and returns an error unless it is whole. It needs no cluster.
func CheckBackup(file io.Reader, passphrase []byte) (*Backup, error) {
	contents, err := backup.Decrypt(file, passphrase)
	if err != nil {
		return nil, err
	}
	header, err := backup.Check(contents)
	if err != nil {
		return nil, err
	}
	return &Backup{ID: header.GetId(), Time: header.GetCreateTime().AsTime()}, nil
}

// RestoreBackup checks a backup's file, and then restores it into an empty cluster. Open engagements come
// back paused. If it is interrupted, call it again.
func (c *Client) RestoreBackup(ctx context.Context, file io.ReadSeeker, passphrase []byte) (*firebreakv1.RestoreBackupResponse, error) {
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return nil, fmt.Errorf("the backup is read twice, so it must be a file: %w", err)
	}
	if _, err := CheckBackup(file, passphrase); err != nil {
		return nil, err
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	contents, err := backup.Decrypt(file, passphrase)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Upkeep.RestoreBackup(ctx)
	if err != nil {
		return nil, err
	}
	send := func(data []byte) error { return stream.Send(&firebreakv1.RestoreBackupRequest{Data: data}) }
	if _, err := io.Copy(backup.Sender(send), contents); err != nil && !errors.Is(err, io.EOF) { // After that one, the reply says why.
		return nil, err
	}
	return stream.CloseAndRecv()
}
