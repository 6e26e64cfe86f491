package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/enrol"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/wait"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) rotate() *cobra.Command {
	signing := a.call("signing-key", "Sign evidence with a new key, and print its public half", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		key, err := client.RotateEvidenceKey(ctx)
		if err != nil {
			return err
		}
		return a.result(object{{"id", "signing-key"}, {"key", key}}, key)
	})
	return group("rotate", "Replace one of the cluster's keys while it runs", a.rotateCA(), a.rotateSealingKey(), signing)
}

func (a *app) rotateSealingKey() *cobra.Command {
	var from string
	cmd := a.call("sealing-key", "Seal every secret with a new key, or finish doing so", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		if from != "" {
			if _, err := os.Stat(filepath.Join(from, pki.AuthorityFile)); err != nil {
				return fmt.Errorf("--from is not the directory that cluster init made: %w", err)
			}
		}
		reply, err := client.Upkeep.RotateSealingKey(ctx, &firebreakv1.RotateSealingKeyRequest{Reveal: from != ""})
		if err != nil {
			return err
		}
		if from != "" {
			key, err := seal.Parse(reply.GetKey())
			if err == nil {
				err = seal.Ring{key}.Save(from)
			}
			if err != nil {
				return fmt.Errorf("the key has been rotated, but %s has the old one; copy %s from a scheduler: %w", from, seal.KeyFile, err)
			}
		}
		return a.result(object{{"id", "sealing-key"}, {"key", reply.GetKeyId()}, {"resealed", reply.GetResealed()}},
			fmt.Sprintf("sealed %s with the key %s", counted(reply.GetResealed(), "record"), reply.GetKeyId()))
	})
	cmd.Flags().StringVar(&from, "from", "", "the directory that cluster init made, which gets the new key too")
	return cmd
}

func (a *app) rotateCA() *cobra.Command {
	var finish bool
	r := &caRotation{}
	cmd := a.call("ca --from DIR", "Have every service trust a new CA; with --finish, reissue them all and retire the old one", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		r.upkeep = client.Upkeep
		run, next := r.begin, fmt.Sprintf("every service trusts the new CA too; give clients %s, and then run this again with --finish", filepath.Join(r.dir, pki.CAFile))
		if finish {
			run, next = r.finish, fmt.Sprintf("the mesh trusts one CA, which is in %s", filepath.Join(r.dir, pki.CAFile))
		}
		if err := run(ctx); err != nil {
			return err
		}
		return a.result(describeCA(r.status), next)
	})
	cmd.Flags().StringVar(&r.dir, "from", "", "the directory that cluster init made, which gets the new CA")
	cmd.Flags().BoolVar(&finish, "finish", false, "go on, once clients trust both CAs")
	cmd.Flags().StringSliceVar(&r.without, "without", nil, "a `ROLE/NAME` that is gone for good, to shut out instead of waiting for it; repeatable")
	cmd.Flags().DurationVar(&r.patience, "timeout", 2*time.Minute, "how long to wait for the services at each stage")
	required(cmd, "from")
	return cmd
}

// A caRotation takes the mesh through its stages. Each run starts from the cluster's status and the
// directory, so one that is interrupted can be run again.
type caRotation struct {
	upkeep   firebreakv1.UpkeepServiceClient
	dir      string
	without  []string
	patience time.Duration
	status   *firebreakv1.CAStatus
}

// look reads the rotation's status, and returns the services that it waits for. It also brings the CA's
// files in the directory up to date.
func (r *caRotation) look(ctx context.Context) (waiting []string, err error) {
	reply, err := r.upkeep.GetKeyStatus(ctx, &firebreakv1.GetKeyStatusRequest{})
	if err != nil {
		return nil, err
	}
	r.status = reply.GetCa()
	for _, l := range r.status.GetWaiting() {
		if !slices.Contains(r.without, l.GetId()) {
			waiting = append(waiting, l.GetId()+": "+l.GetReason())
		}
	}
	return waiting, enrol.Follow(r.dir, r.status.GetRoots(), r.status.GetStage() != firebreakv1.CAStage_CA_STAGE_TRUSTING || len(waiting) == 0)
}

// await returns once the stage waits for nobody. Members of etcd are away for a moment meanwhile.
func (r *caRotation) await(ctx context.Context) error {
	for began := time.Now(); ; wait.Sleep(ctx, 250*time.Millisecond) {
		waiting, err := r.look(ctx)
		late := time.Since(began) > r.patience
		switch {
		case err != nil && (late || status.Code(err) != codes.Unavailable):
			return err
		case err == nil && len(waiting) == 0:
			return nil
		case late:
			return fmt.Errorf("the rotation waits for these, and the cluster works meanwhile; run this again when they are back, or name those that are gone with --without\n  %s", strings.Join(waiting, "\n  "))
		}
	}
}

func (r *caRotation) begin(ctx context.Context) error {
	if _, err := r.look(ctx); err != nil {
		return err
	}
	if r.status.GetStage() == firebreakv1.CAStage_CA_STAGE_REISSUING {
		return errors.New("services are getting their new certificates already; go on with --finish")
	}
	if _, err := os.Stat(filepath.Join(r.dir, pki.NextAuthorityFile)); err == nil || r.status.GetStage() == firebreakv1.CAStage_CA_STAGE_SETTLED {
		next, endorsement, err := enrol.Successor(r.dir)
		if err == nil {
			_, err = r.upkeep.BeginCARotation(ctx, &firebreakv1.BeginCARotationRequest{Authority: next.Reveal(), Endorsement: endorsement})
		}
		if err != nil {
			return err
		}
	}
	return r.await(ctx)
}

func (r *caRotation) finish(ctx context.Context) error {
	for refusals := 0; ; {
		if err := r.await(ctx); err != nil || r.status.GetStage() == firebreakv1.CAStage_CA_STAGE_SETTLED {
			return err
		}
		// A host may have just joined, or a scheduler started.
		if _, err := r.upkeep.AdvanceCARotation(ctx, &firebreakv1.AdvanceCARotationRequest{Stage: r.status.GetStage(), Without: r.without}); err != nil {
			if refusals++; refusals == 5 || !wait.Sleep(ctx, time.Second) {
				return err
			}
		}
	}
}

func fingerprints(ca *firebreakv1.CAStatus) (all []string) {
	for _, root := range ca.GetRoots() {
		all = append(all, pki.Fingerprint(root))
	}
	return all
}

func describeLaggards(waiting []*firebreakv1.Laggard) []object {
	all := []object{}
	for _, l := range waiting {
		all = append(all, describe(l))
	}
	return all
}

func describeCA(ca *firebreakv1.CAStatus) object {
	return withRotateTime(object{{"id", "ca"}, {"state", word(ca.GetStage())}, {"roots", fingerprints(ca)}, {"waiting", describeLaggards(ca.GetWaiting())}}, ca.GetRotateTime())
}

func withRotateTime(o object, at *timestamppb.Timestamp) object {
	if at == nil {
		return o
	}
	return append(o, member{"rotate_time", at.AsTime()})
}

func (a *app) keyStatus() *cobra.Command {
	return a.call("keys", "Show the cluster's CA, sealing key and signing key, and whom a rotation waits for", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		reply, err := client.GetKeyStatus(ctx)
		if err != nil {
			return err
		}
		lines := func(id, state, key string, at *timestamppb.Timestamp, waiting []*firebreakv1.Laggard) []string {
			all := details(id, state, "  key", key, "  rotated", when(at))
			for _, l := range waiting {
				all = append(all, details("  waits for", l.GetId()+": "+l.GetReason())...)
			}
			return all
		}
		ca, sealing, stage := reply.GetCa(), reply.GetSealing(), "settled"
		if sealing.GetRotating() {
			stage = "rotating"
		}
		return cmp.Or(
			a.result(describeCA(ca), lines("ca", word(ca.GetStage()), strings.Join(fingerprints(ca), " "), ca.GetRotateTime(), ca.GetWaiting())...),
			a.result(withRotateTime(object{{"id", "sealing-key"}, {"state", stage}, {"key", sealing.GetKeyId()}, {"waiting", describeLaggards(sealing.GetWaiting())}}, sealing.GetRotateTime()),
				lines("sealing-key", stage, sealing.GetKeyId(), sealing.GetRotateTime(), sealing.GetWaiting())...),
			a.result(object{{"id", "signing-key"}, {"key", reply.GetEvidenceKey()}}, details("signing-key", cmp.Or(reply.GetEvidenceKey(), "unknown: the monitor did not answer"))...),
		)
	})
}
