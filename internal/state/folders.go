package state

import meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"

// Folders lists those of durable snapshots in object storage, by tenant and name.
func (s *Store) Folders() Table[*meshv1.FolderRecord] {
	return newTable[*meshv1.FolderRecord](s.Client, "folders", "folder")
}
