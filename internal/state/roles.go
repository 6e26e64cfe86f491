package state

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/authpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/firebreak-dev/firebreak/internal/pki"
)

// A span is the keys from one up to another, or with no end, one key.
type span struct{ from, to string }

func prefixSpan(prefix string) span { return span{prefix, clientv3.GetPrefixRangeEnd(prefix)} }

// grantsOf returns all that a service's role may do.
func grantsOf(role pki.Role) map[span]authpb.Permission_Type {
	grants := map[span]authpb.Permission_Type{}
	if role == pki.Scheduler {
		// What lies between the observed tables, so that a scheduler of a later version can use a new one.
		rest := prefixSpan(root)
		for _, name := range slices.Sorted(maps.Keys(rules)) {
			if table := prefixSpan(root + name + "/"); rules[name].observed {
				grants[span{rest.from, table.from}], grants[table], rest.from = authpb.Permission_READWRITE, authpb.Permission_READ, table.to
			}
		}
		grants[rest] = authpb.Permission_READWRITE
		return grants
	}
	grants[span{from: formatKey}] = authpb.Permission_READ
	for name, r := range rules {
		switch table := prefixSpan(root + name + "/"); {
		case slices.Contains(r.writers, role):
			grants[table] = authpb.Permission_READWRITE
		case slices.Contains(r.readers, role):
			grants[table] = authpb.Permission_READ
		}
		if slices.Contains(r.owners, role) {
			grants[prefixSpan(root+name+"/"+string(role)+"/")] = authpb.Permission_READWRITE
		}
	}
	return grants
}

// administrator is etcd's name for its own user and role.
const administrator = "root"

// Authorize gives etcd a user and a role for each service, with exactly the permissions of the rules, and
// turns authentication on. A user is known by its certificate's common name, and has no password. It needs
// the credentials of a member of etcd, and writes only what differs, so it is safe to repeat.
func (s *Store) Authorize(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 4*callTimeout)
	defer cancel()
	users := map[string]string{administrator: administrator, string(pki.Etcd): administrator}
	for _, role := range append(by(pki.Scheduler), limited...) {
		if err := s.setRole(ctx, string(role), grantsOf(role)); err != nil {
			return fmt.Errorf("setting etcd's role %s: %w", role, err)
		}
		users[string(role)] = string(role)
	}
	for user, role := range users {
		if err := s.setUser(ctx, user, role); err != nil {
			return fmt.Errorf("setting etcd's user %s: %w", user, err)
		}
	}
	reply, err := s.Client.AuthStatus(ctx)
	if err == nil && !reply.Enabled {
		_, err = s.Client.AuthEnable(ctx)
	}
	if err != nil {
		return fmt.Errorf("turning etcd's authentication on: %w", err)
	}
	return nil
}

// unless returns nil for an error that means that another member has just done the same.
func unless(done, err error) error {
	if errors.Is(err, done) {
		return nil
	}
	return err
}

// setRole grants before it revokes, so that a service that is running loses nothing that it keeps.
func (s *Store) setRole(ctx context.Context, name string, wanted map[span]authpb.Permission_Type) error {
	held := map[span]authpb.Permission_Type{}
	role, err := s.Client.RoleGet(ctx, name)
	if errors.Is(err, rpctypes.ErrRoleNotFound) {
		_, err = s.Client.RoleAdd(ctx, name)
	} else if err == nil {
		for _, p := range role.Perm {
			held[span{string(p.Key), string(p.RangeEnd)}] = p.PermType
		}
	}
	if err := unless(rpctypes.ErrRoleAlreadyExist, err); err != nil {
		return err
	}
	var granting errgroup.Group // Together, so that they share etcd's writes to its disk.
	for keys, kind := range wanted {
		if old, ok := held[keys]; !ok || old != kind {
			granting.Go(func() error {
				_, err := s.Client.RoleGrantPermission(ctx, name, keys.from, keys.to, clientv3.PermissionType(kind))
				return err
			})
		}
	}
	err = granting.Wait()
	for keys := range held {
		if _, ok := wanted[keys]; !ok && err == nil {
			_, err = s.Client.RoleRevokePermission(ctx, name, keys.from, keys.to)
			err = unless(rpctypes.ErrPermissionNotGranted, err)
		}
	}
	return err
}

func (s *Store) setUser(ctx context.Context, name, role string) error {
	var held []string
	user, err := s.Client.UserGet(ctx, name)
	if errors.Is(err, rpctypes.ErrUserNotFound) {
		_, err = s.Client.UserAddWithOptions(ctx, name, "", &clientv3.UserAddOptions{NoPassword: true})
	} else if err == nil {
		held = user.Roles
	}
	if err = unless(rpctypes.ErrUserAlreadyExist, err); err == nil && !slices.Contains(held, role) {
		_, err = s.Client.UserGrantRole(ctx, name, role)
	}
	for _, other := range held {
		if other != role && name != administrator && err == nil {
			_, err = s.Client.UserRevokeRole(ctx, name, other)
			err = unless(rpctypes.ErrRoleNotGranted, err)
		}
	}
	return err
}
