package enrol

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
)

// Successor returns the CA that is to follow the one that Init made in dir, and that one's endorsement of it.
// It is the same one until Follow has made it the present one.
func Successor(dir string) (next *pki.Authority, endorsement []byte, err error) {
	present, err := pki.LoadAuthority(filepath.Join(dir, pki.AuthorityFile))
	if err == nil {
		next, err = pki.OpenAuthority(filepath.Join(dir, pki.NextAuthorityFile))
	}
	if err == nil {
		endorsement, err = present.Endorse(next)
	}
	return next, endorsement, err
}

// Follow brings dir up to date with the CAs that the mesh trusts, in DER with the newest last. With succeed, that
// one is trusted everywhere, and is from now on the one that Issue signs with.
func Follow(dir string, roots [][]byte, succeed bool) error {
	holds := func(name string, roots [][]byte) bool {
		ca, err := pki.LoadAuthority(filepath.Join(dir, name))
		return err == nil && slices.ContainsFunc(roots, func(root []byte) bool { return bytes.Equal(root, ca.Root()) })
	}
	newest := roots[max(0, len(roots)-1):]
	if !holds(pki.AuthorityFile, newest) && !holds(pki.NextAuthorityFile, newest) {
		return fmt.Errorf("%s lacks the key of the cluster's newest CA; give the directory that `cluster init` made, or copy %s and any %s into it from a scheduler",
			dir, pki.AuthorityFile, pki.NextAuthorityFile)
	}
	if err := pki.WriteRoots(dir, roots...); err != nil || !succeed || !holds(pki.NextAuthorityFile, newest) {
		return err
	}
	// A sealing key that is derived from the CA's must be from the old one's.
	if err := seal.Inherit(dir); err != nil {
		return err
	}
	if err := os.Rename(filepath.Join(dir, pki.NextAuthorityFile), filepath.Join(dir, pki.AuthorityFile)); err != nil {
		return err
	}
	return disk.Sync(dir)
}
