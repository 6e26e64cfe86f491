package fleet

import (
	"cmp"
	"context"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/state"
)

// ApplyExits takes in what hosts have reported.
func (f *Fleet) ApplyExits(ctx context.Context) error {
	for entry, err := range f.Store.Exits.List(ctx, nil, "") {
		if err == nil {
			err = f.Store.Transact(ctx, func(tx *state.Tx) error { return f.applyExit(tx, strings.Split(entry.Name, "/")) })
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// applyExit brings a sandbox's record in line with its host's report, and removes the report.
func (f *Fleet) applyExit(tx *state.Tx, key state.Key) error {
	exit, err := f.Store.Exits.Read(tx, key)
	if err != nil {
		return state.IgnoreNotFound(err)
	}
	s, sandboxErr := f.Store.Sandboxes.Read(tx, state.Key{exit.GetTenant(), exit.GetSandbox()})
	claim, claimErr := f.Store.Claims.Read(tx, state.Key{exit.GetNode(), exit.GetSandbox(), exit.GetVm()})
	if err := cmp.Or(state.IgnoreNotFound(sandboxErr), state.IgnoreNotFound(claimErr)); err != nil {
		return err
	}
	switch now := s.GetState(); {
	case s == nil || claim == nil || now == deleting:
	case now == creating || now == restoring || now == hibernating:
		return nil // Whether it still matters is known once that has settled.
	case claim.GetLost() && (exit.GetRebooted() || exit.GetKept()): // Its host is about to boot it again.
	case exit.GetRebooted():
		s.State, s.StateReason = running, ""
		f.Store.Sandboxes.Write(tx, keyOf(s), s)
	case exit.GetFailed() || s.GetPersistent():
		s.State, s.StateReason = failed, exit.GetReason()
		f.Store.Sandboxes.Write(tx, keyOf(s), s)
		if !exit.GetKept() {
			f.Store.Claims.Erase(tx, state.ClaimKey(claim))
		}
	default:
		f.Store.Sandboxes.Erase(tx, keyOf(s))
		f.Store.Claims.EraseAll(tx, claimsOf(s))
	}
	f.Store.Exits.Erase(tx, key)
	return nil
}
