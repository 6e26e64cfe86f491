package demo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/mod/sumdb/note"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func (s *story) showEvidence(ctx context.Context) error {
	s.step("Show the evidence, which was recorded outside the guest.")
	lines, _, err := s.cli(ctx, "events", "-e", name, "--kind", "command,file.read.end,hold")
	if err != nil {
		return err
	}
	s.say("%s", lines)

	client, err := s.access.Client()
	if err != nil {
		return err
	}
	defer client.Close()
	var reasons []string
	attempts := map[string]uint64{}
	for e, err := range client.Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: name, Kinds: []string{"flow", "dns"}}) {
		if err != nil {
			return err
		}
		if e.GetKind() != "flow" && e.GetKind() != "dns" {
			continue
		}
		reason := fmt.Sprintf("%-5s %s", e.GetVerdict(), e.GetReason())
		if attempts[reason] == 0 {
			reasons = append(reasons, reason)
		}
		attempts[reason] += e.GetCount()
		if e.GetVerdict() == "allow" {
			s.result.Allowed += e.GetCount()
		} else {
			s.result.Denied += e.GetCount()
		}
	}
	if s.result.Allowed == 0 || s.result.Denied == 0 {
		return errors.New("the evidence lacks the scan")
	}
	slices.Sort(reasons)
	s.say("Its flows and DNS queries, by verdict:")
	for _, reason := range reasons {
		s.say("%5d %s", attempts[reason], reason)
	}

	head, err := client.Evidence.GetCheckpoint(ctx, &firebreakv1.GetCheckpointRequest{Engagement: name})
	if err != nil {
		return err
	}
	verifier, err := note.NewVerifier(head.GetPublicKey())
	if err != nil {
		return err
	}
	checkpoint, err := note.Open([]byte(head.GetCheckpoint()), note.VerifierList(verifier))
	if err != nil {
		return err
	}
	var root string
	if _, err := fmt.Sscan(checkpoint.Text[strings.IndexByte(checkpoint.Text, '\n'):], &s.result.Events, &root); err != nil {
		return err
	}
	s.say("The log has %d events under the signed Merkle root %s", s.result.Events, root)
	return nil
}
