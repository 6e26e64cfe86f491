package api

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/audit"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// SignIn audits itself, since only it knows the tenant.
func (s *Server) SignIn(ctx context.Context, req *firebreakv1.SignInRequest) (reply *firebreakv1.SignInResponse, err error) {
	caller := auth.From(ctx)
	rule, err := chooseRule(caller.Rules, req)
	if err != nil {
		return nil, err
	}
	caller.Tenant = rule.Tenant
	about := &firebreakv1.Token{
		Tenant: rule.Tenant, Role: auth.RoleOf(rule), Engagement: rule.Engagement, Issuer: caller.Token.GetIssuer(), Subject: caller.Token.GetSubject(),
	}
	log := audit.Of(rule.Tenant)
	if about.GetRole() == firebreakv1.Role_ROLE_PLATFORM {
		log = audit.Platform
	}
	if _, err := s.Store.Tenants.Get(ctx, state.Key{rule.Tenant}); err != nil {
		return nil, err
	}
	asked := &firebreakv1.SignInRequest{Tenant: rule.Tenant, Role: about.GetRole()}
	end, err := audit.Recorder{Spool: s.Spool}.Begin(ctx, log, caller, firebreakv1.TenantService_SignIn_FullMethodName, asked)
	if err != nil {
		return nil, err
	}
	reply = &firebreakv1.SignInResponse{Token: about}
	reply.Secret, err = s.issue(ctx, about, cmp.Or(rule.TTL, defaultSessionTTL))
	end(reply, err)
	return reply, err
}

// chooseRule never guesses between tenants or roles. Of the rules that are left, the first decides.
func chooseRule(matched []service.OIDCRule, req *firebreakv1.SignInRequest) (service.OIDCRule, error) {
	var all, left []string
	var first service.OIDCRule
	for _, rule := range slices.Backward(matched) {
		choice := fmt.Sprintf("%s in %s", rule.Role, rule.Tenant)
		if all = append(all, choice); cmp.Or(req.GetTenant(), rule.Tenant) == rule.Tenant && cmp.Or(req.GetRole(), auth.RoleOf(rule)) == auth.RoleOf(rule) {
			first, left = rule, append(left, choice)
		}
	}
	slices.Sort(all)
	slices.Sort(left)
	switch left = slices.Compact(left); len(left) {
	case 0:
		return first, status.Errorf(codes.PermissionDenied, "this ID token can only be %s", strings.Join(slices.Compact(all), ", or "))
	case 1:
		return first, nil
	}
	return first, status.Errorf(codes.InvalidArgument, "this ID token can be %s; choose with --tenant and --role", strings.Join(left, ", or "))
}
