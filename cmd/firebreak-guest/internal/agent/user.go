package agent

import (
	"errors"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/thread"
)

type account struct {
	syscall.Credential
	name, home string
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 31)
	return uint32(id), err == nil
}

// lookupAccount reads USER[:GROUP]. A number need not be in the image's files.
func (s *server) lookupAccount(spec string) (account, error) {
	if spec == "" {
		return account{name: "root", home: "/root"}, nil
	}
	name, group, hasGroup := strings.Cut(spec, ":")
	uid, numeric := parseID(name)
	a := account{Credential: syscall.Credential{Uid: uid, Gid: uid}, name: name, home: "/"}
	if s.built { // As in a container. Images that run as any user give their files to this group.
		a.Gid = 0
	}

	lookup := user.Lookup
	if numeric {
		lookup = user.LookupId
	}
	if entry, err := lookup(name); err == nil {
		a.name, a.home = entry.Username, entry.HomeDir
		a.Uid, _ = parseID(entry.Uid)
		a.Gid, _ = parseID(entry.Gid)
		groups, _ := entry.GroupIds()
		for _, text := range groups {
			if gid, ok := parseID(text); ok {
				a.Groups = append(a.Groups, gid)
			}
		}
	} else if !numeric {
		return a, status.Errorf(codes.InvalidArgument, "the sandbox has no user %q", name)
	}

	if hasGroup {
		if entry, err := user.LookupGroup(group); err == nil {
			group = entry.Gid
		}
		gid, ok := parseID(group)
		if !ok {
			return a, status.Errorf(codes.InvalidArgument, "the sandbox has no group %q", group)
		}
		a.Gid, a.Groups = gid, nil
	}
	return a, nil
}

// resolve makes a path absolute, starting from the account's home if it has one.
func (a account) resolve(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	if unix.Access(a.home, unix.F_OK) != nil {
		return filepath.Join("/", path)
	}
	return filepath.Join(a.home, path)
}

// do calls f with the account's access to files.
func (a account) do(f func() error) error {
	if a.Uid == 0 && a.Gid == 0 {
		return f()
	}
	return thread.Run(func() error {
		// The raw call changes this thread alone.
		groups := append([]uint32{a.Gid}, a.Groups...)
		if _, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(groups)), uintptr(unsafe.Pointer(&groups[0])), 0); errno != 0 {
			return errno
		}
		if err := errors.Join(unix.Setfsgid(int(a.Gid)), unix.Setfsuid(int(a.Uid))); err != nil {
			return err
		}
		return f()
	})
}
