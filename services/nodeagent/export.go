package nodeagent

import (
	"bytes"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

const exportPiece = 256 << 10

// exporter sends the scheduler a snapshot's files as bytes. No host reads what is in them.
type exporter struct {
	firebreakv1.UnimplementedHaltServiceServer
	store *snapshot.Store
}

func (e exporter) ExportSnapshot(req *firebreakv1.ExportSnapshotRequest, stream firebreakv1.HaltService_ExportSnapshotServer) error {
	held := e.store.Hold(req.GetId())
	defer held.Release()
	if held == nil || held.IsTemplate() || held.Manifest.GetTenant() != rpc.Tenant(stream.Context()) {
		return status.Errorf(codes.NotFound, "the host does not have the snapshot %q", req.GetId())
	}
	files := [][2]string{{"memory", vmm.MemoryFile}, {"disk", snapshot.DiskFile}}
	if req.GetImage() {
		files = append(files, [2]string{"image", snapshot.ImageFile})
	}
	for _, file := range files {
		if err := exportFile(file[0], held.Path(file[1]), stream.Send); err != nil {
			return err
		}
	}
	return nil
}

func exportFile(name, path string, send func(*firebreakv1.ExportSnapshotResponse) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	extents, err := disk.Extents(file)
	if err != nil {
		return err
	}
	if err := send(&firebreakv1.ExportSnapshotResponse{File: name, Size: uint64(info.Size())}); err != nil {
		return err
	}
	zeros := make([]byte, exportPiece)
	for _, extent := range extents {
		for at := extent.Start; at < extent.End; at += exportPiece {
			data := make([]byte, min(exportPiece, extent.End-at))
			if _, err := file.ReadAt(data, at); err != nil {
				return err
			}
			if bytes.Equal(data, zeros[:len(data)]) {
				continue
			}
			if err := send(&firebreakv1.ExportSnapshotResponse{File: name, Size: uint64(info.Size()), Offset: uint64(at), Data: data}); err != nil {
				return err
			}
		}
	}
	return nil
}
