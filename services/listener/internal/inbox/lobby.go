package inbox

import (
	"context"
	"database/sql"

	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// Lobby returns the address of the listener at which an engagement's connections to leased ports meet, or "".
func (in *Inbox) Lobby(ctx context.Context, key standing.Key) (address string, err error) {
	err = in.db.Reader.QueryRowContext(ctx, "SELECT coalesce(max(lobby), '') FROM usage WHERE engagement = ?", shelf.Name(key)).Scan(&address)
	return address, err
}

// MoveLobby changes an engagement's Lobby, unless another listener has moved it first.
func (in *Inbox) MoveLobby(ctx context.Context, key standing.Key, from, to string) error {
	return in.db.Change(ctx, key, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE usage SET lobby = ? WHERE engagement = ? AND lobby = ?", to, shelf.Name(key), from)
		return err
	})
}
