package keys

import (
	"cmp"
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	settled   = firebreakv1.CAStage_CA_STAGE_SETTLED
	trusting  = firebreakv1.CAStage_CA_STAGE_TRUSTING
	reissuing = firebreakv1.CAStage_CA_STAGE_REISSUING
)

var errNoAuthority = status.Errorf(codes.FailedPrecondition, "this scheduler has no %s, so it signs no certificates; `firebreak dev` takes no other hosts", pki.AuthorityFile)

func (s *Store) held() [2]*pki.Authority {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.authorities
}

// authority returns the CA with a fingerprint if this scheduler has its key, or else nil.
func (s *Store) authority(fingerprint string) *pki.Authority {
	for _, ca := range s.held() {
		if ca != nil && ca.Fingerprint() == fingerprint {
			return ca
		}
	}
	return nil
}

func (s *Store) setAuthority(slot int, ca *pki.Authority) (err error) {
	if path := filepath.Join(s.creds.Dir(), authorityFiles[slot]); ca == nil {
		err = os.Remove(path)
	} else {
		err = disk.WriteFile(path, ca.Reveal())
	}
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.authorities[slot] = ca
	}
	return err
}

// addAuthority puts a CA in one of the two slots. It overwrites none whose fingerprint is in wanted, which has at
// most this CA's and one other.
func (s *Store) addAuthority(ca *pki.Authority, wanted []string) error {
	if s.authority(ca.Fingerprint()) != nil {
		return nil
	}
	if next := s.held()[1]; next != nil && slices.Contains(wanted, next.Fingerprint()) {
		return s.setAuthority(0, ca)
	}
	return s.setAuthority(1, ca)
}

// dropAuthorities keeps the one that signs alone, once no other is trusted.
func (s *Store) dropAuthorities(w wants) error {
	signer := s.authority(w.trust.GetSigner())
	if signer == nil || len(w.trust.GetRoots()) > 1 || s.held()[1] == nil {
		return nil
	}
	if err := s.setAuthority(0, signer); err != nil {
		return err
	}
	return s.setAuthority(1, nil)
}

// trust returns the mesh's CAs. Before the first rotation, that is the one that this scheduler has.
func (s *Store) trust(tx *state.Tx) (*meshv1.TrustRecord, error) {
	record, err := s.State.Trust.Read(tx, state.Only)
	if !state.IsNotFound(err) {
		return record, err
	}
	if ca := s.held()[0]; ca != nil {
		return &meshv1.TrustRecord{Roots: [][]byte{ca.Root()}, Signer: ca.Fingerprint()}, nil
	}
	roots, err := pki.ReadRoots(s.creds.Dir())
	return &meshv1.TrustRecord{Roots: roots[:min(1, len(roots))]}, err
}

func (s *Store) signerOf(trust *meshv1.TrustRecord) (*pki.Authority, error) {
	if s.held()[0] == nil {
		return nil, errNoAuthority
	}
	if ca := s.authority(trust.GetSigner()); ca != nil {
		return ca, nil
	}
	return nil, errBehind
}

// Signer returns the CA that signs members' certificates, and in DER all that they must trust.
func (s *Store) Signer(tx *state.Tx) (ca *pki.Authority, roots [][]byte, err error) {
	trust, err := s.trust(tx)
	if err == nil {
		ca, err = s.signerOf(trust)
	}
	return ca, trust.GetRoots(), err
}

// Pin returns the fingerprint by which a host that joins knows this scheduler.
func (s *Store) Pin() (string, error) {
	if s.held()[0] == nil {
		return "", errNoAuthority
	}
	return s.creds.Issuer(), nil
}

func newest(trust *meshv1.TrustRecord) string {
	return pki.Fingerprint(trust.GetRoots()[len(trust.GetRoots())-1])
}

func stageOf(trust *meshv1.TrustRecord) firebreakv1.CAStage {
	switch {
	case len(trust.GetRoots()) <= 1:
		return settled
	case trust.GetSigner() == newest(trust):
		return reissuing
	}
	return trusting
}

// BeginCA has the mesh trust a new CA too, which the present one must have endorsed. It is safe to repeat.
func (s *Store) BeginCA(ctx context.Context, next *pki.Authority, endorsement []byte) error {
	s.turning.Lock()
	defer s.turning.Unlock()
	return s.State.Transact(ctx, func(tx *state.Tx) error {
		trust, err := s.trust(tx)
		if err != nil {
			return err
		}
		present, err := s.signerOf(trust)
		switch {
		case err != nil:
			return err
		case newest(trust) == next.Fingerprint(): // The only scheduler that had its key may have been lost.
			return s.addAuthority(next, wants{trust: trust}.authorities())
		case stageOf(trust) != settled:
			return status.Errorf(codes.FailedPrecondition, "a rotation to the CA %s is under way; finish that first", newest(trust))
		case !present.HasEndorsed(next, endorsement):
			return status.Errorf(codes.FailedPrecondition, "the new CA is not endorsed by the cluster's, which is %s; copy %s from a scheduler", present.Fingerprint(), pki.AuthorityFile)
		}
		s.State.Trust.Write(tx, state.Only, &meshv1.TrustRecord{Roots: [][]byte{present.Root(), next.Root()}, Signer: present.Fingerprint(), RotateTime: timestamppb.Now()})
		return s.addAuthority(next, []string{present.Fingerprint()})
	})
}

// AdvanceCA ends a stage that waits for nobody but those in without. It does nothing in any other stage.
func (s *Store) AdvanceCA(ctx context.Context, stage firebreakv1.CAStage, without []string) error {
	return s.State.Transact(ctx, func(tx *state.Tx) error {
		trust, err := s.trust(tx)
		if err != nil || stageOf(trust) != stage || stage == settled {
			return err
		}
		waiting, err := s.laggards(tx, trust)
		if err != nil {
			return err
		}
		for _, l := range waiting {
			if !slices.Contains(without, l.GetId()) {
				return status.Errorf(codes.FailedPrecondition, "the rotation waits for %s: %s", l.GetId(), l.GetReason())
			}
		}
		if s.authority(newest(trust)) == nil {
			return errBehind
		}
		if trust.Signer = newest(trust); stage == reissuing {
			trust.Roots = trust.GetRoots()[1:]
			for _, l := range waiting { // They are shut out. One that comes back with a new certificate says so again.
				if who := state.Key(strings.Split(l.GetId(), "/")); who[0] != string(pki.NodeAgent) && who[0] != string(pki.Proxy) {
					s.State.Members.Erase(tx, who)
					s.State.TrustReports().Erase(tx, who)
				}
			}
		}
		s.State.Trust.Write(tx, state.Only, trust)
		return nil
	})
}

// CAStatus says which CAs are trusted, and whom a rotation waits for.
func (s *Store) CAStatus(ctx context.Context) (about *firebreakv1.CAStatus, err error) {
	err = s.State.Transact(ctx, func(tx *state.Tx) error {
		trust, err := s.trust(tx)
		about = &firebreakv1.CAStatus{Stage: stageOf(trust), Roots: trust.GetRoots(), RotateTime: trust.GetRotateTime()}
		if err == nil && trust.GetRotateTime() != nil {
			about.Waiting, err = s.laggards(tx, trust)
		}
		return err
	})
	return about, err
}

// members returns the report of each service that has ever run and of each host that has joined, by ROLE/NAME.
// That is nil if it has made none. The transaction depends on all of that.
func (s *Store) members(tx *state.Tx) (map[string]*meshv1.TrustReport, error) {
	hosts, hostsErr := s.State.Hosts.ReadAll(tx, nil)
	_, reportsErr := s.State.TrustReports().ReadAll(tx, nil)
	announced, announcedErr := s.State.Members.Names(tx.Context(), nil)
	if err := cmp.Or(hostsErr, reportsErr, announcedErr); err != nil {
		return nil, err
	}
	members := map[string]*meshv1.TrustReport{}
	for name := range announced {
		members[name] = nil
	}
	for entry, err := range s.State.TrustReports().List(tx.Context(), nil, "") {
		if err != nil {
			return nil, err
		}
		members[entry.Name] = entry.Record
	}
	for _, host := range hosts {
		for _, role := range []pki.Role{pki.NodeAgent, pki.Proxy} {
			name := pki.Identity{Role: role, Instance: host.GetNode().GetName()}.String()
			if _, known := members[name]; host.GetRemoved() {
				delete(members, name)
			} else if !known {
				members[name] = nil
			}
		}
	}
	return members, nil
}

func (s *Store) laggards(tx *state.Tx, trust *meshv1.TrustRecord) (waiting []*firebreakv1.Laggard, err error) {
	members, err := s.members(tx)
	keepers, keepersErr := s.State.Keepers().All(tx.Context(), nil)
	if err := cmp.Or(err, keepersErr); err != nil {
		return nil, err
	}
	reasons, stage, roots := map[string]string{}, stageOf(trust), wants{trust: trust}.authorities()
	for _, k := range keepers {
		name := pki.Identity{Role: pki.Scheduler, Instance: k.GetName()}.String()
		if held := k.GetAuthorities(); len(held) > 0 && !slices.Contains(held, newest(trust)) {
			reasons[name] = "it lacks the new CA's key"
		} else if stage == settled && len(held) > 1 {
			reasons[name] = "it still has the old CA's key"
		}
	}
	for name, report := range members {
		switch {
		case report == nil:
			reasons[name] = "it has never reported; it is down, or of an earlier version"
		case !slices.Contains(report.GetRoots(), newest(trust)):
			reasons[name] = "it does not trust the new CA yet"
		case stage != settled && report.GetIssuer() != newest(trust) && !report.GetRenews():
			reasons[name] = "its configuration lists no schedulers to get a certificate from"
		case stage != trusting && report.GetIssuer() != newest(trust):
			reasons[name] = "its certificate is from the old CA"
		case !slices.Equal(report.GetRoots(), roots):
			reasons[name] = "it has not taken the present list of CAs"
		}
	}
	for _, name := range slices.Sorted(maps.Keys(reasons)) {
		waiting = append(waiting, &firebreakv1.Laggard{Id: name, Reason: reasons[name]})
	}
	return waiting, nil
}
