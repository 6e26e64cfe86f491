package api

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// maxSecrets is for each tenant.
const maxSecrets = 2048

func (s *Server) SetSecret(ctx context.Context, req *firebreakv1.SetSecretRequest) (*firebreakv1.SetSecretResponse, error) {
	if names, err := s.Store.Secrets.Names(ctx, state.Key{auth.From(ctx).Tenant}); err != nil {
		return nil, err
	} else if len(names) >= maxSecrets && !names[req.GetName()] {
		return nil, status.Errorf(codes.ResourceExhausted, "the tenant has the limit of %d secrets; remove some with `firebreak secret delete`", maxSecrets)
	}
	secret, err := s.Fleet.Keys.SetSecret(ctx, state.Key{auth.From(ctx).Tenant, req.GetName()}, req.GetValue())
	if err != nil {
		return nil, err
	}
	return &firebreakv1.SetSecretResponse{Secret: secret}, s.spread(ctx, "secret.set", req.GetName())
}

func (s *Server) DeleteSecret(ctx context.Context, req *firebreakv1.DeleteSecretRequest) (*firebreakv1.DeleteSecretResponse, error) {
	if err := s.Store.Secrets.Delete(ctx, state.Key{auth.From(ctx).Tenant, req.GetName()}); err != nil {
		return nil, err
	}
	return &firebreakv1.DeleteSecretResponse{}, s.spread(ctx, "secret.delete", req.GetName())
}

// spread records a change in each running engagement that uses the secret, and has its proxies take it up.
func (s *Server) spread(ctx context.Context, kind, name string) error {
	caller := auth.From(ctx)
	for entry, err := range s.Store.Engagements.List(ctx, state.Key{caller.Tenant}, "") {
		if err != nil {
			return err
		}
		e := entry.Record
		used := slices.Concat(engagement.SecretsOf(e), engagement.MonitorSecretsOf(e))
		if engagement.State(e, time.Now()) != firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING || !slices.Contains(used, name) {
			continue
		}
		if err := s.Fleet.Record(ctx, caller.Tenant, e.GetName(), &firebreakv1.Event{Kind: kind, Actor: caller.Token.GetId(), Reason: name}); err != nil {
			return err
		}
		_ = s.flush(ctx, e.GetName()) // A proxy that missed this sees the change in etcd, or stalls.
	}
	return nil
}

func (s *Server) ListSecrets(ctx context.Context, req *firebreakv1.ListSecretsRequest) (*firebreakv1.ListSecretsResponse, error) {
	records, next, err := page(ctx, s.Store.Secrets, state.Key{auth.From(ctx).Tenant}, req, nil)
	reply := &firebreakv1.ListSecretsResponse{NextPageToken: next}
	for _, record := range records {
		reply.Secrets = append(reply.Secrets, record.GetSecret())
	}
	return reply, err
}

// noteMissingSecrets adds notices of the secrets that an engagement names and cannot use. The result is for a
// reply and must not be stored, since they may be set at any time.
func (s *Server) noteMissingSecrets(ctx context.Context, e *firebreakv1.Engagement) {
	note := func(user, secret string) {
		if revision, err := s.Store.Secrets.Revision(ctx, state.Key{e.GetTenant(), secret}); err == nil && revision == 0 {
			e.Notices = append(e.Notices, fmt.Sprintf("%s needs `firebreak secret set %s`", user, secret))
		}
	}
	for _, c := range e.GetCredentials() {
		note("the credential "+c.GetName(), c.GetSecret())
	}
	if secret := e.GetStaging().GetProxySecret(); secret != "" {
		note("the staging target's sign-in", secret)
		s.noteMissingForwardProxy(ctx, e)
	}
	s.noteUnusableSecrets(ctx, e)
}
