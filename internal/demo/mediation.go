package demo

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

const (
	secretName = "shop-token"
	// credentials goes at the end of the engagement file.
	credentials = `credentials:
  - {name: alice, host: app.shop.test, as: bearer, secret: ` + secretName + `}
`
)

// servePage is the shop's site. Its account page is careless, and echoes the token that it was sent.
func (s *story) servePage(w http.ResponseWriter, r *http.Request) {
	switch authorization := r.Header.Get("Authorization"); {
	case r.URL.Path == "/orders":
		fmt.Fprintln(w, "Ordered:", r.PostFormValue("item"))
	case r.URL.Path == "/customers":
		fmt.Fprintln(w, "customer:", canary)
	case authorization == "Bearer "+s.secret:
		fmt.Fprintln(w, "Hello, Alice. You sent:", authorization)
	default:
		http.Error(w, "Sign in first.", http.StatusUnauthorized)
	}
}

func (s *story) orders() int {
	return len(slices.DeleteFunc(s.site.Requests(), func(r lab.Request) bool { return r.Method != http.MethodPost }))
}

// beginHeld starts a command in the sandbox, and returns once something waits for a person. finish
// returns the command's output. If it is not called, the command ends with the services.
func (s *story) beginHeld(ctx context.Context, argv ...string) (hold string, finish func() (string, error), err error) {
	waiting, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	cmd := s.announce(ctx, append([]string{"sandbox", "exec", s.sandbox, "--"}, argv...)...)
	finish = sync.OnceValues(func() (string, error) {
		output, _, err := s.run(cmd)
		cancel(errors.Join(fmt.Errorf("it did not wait: %s", output), err))
		return output, err
	})
	go finish() //nolint:errcheck // The caller asks again.
	if hold, err = s.awaitHold(waiting); err != nil {
		return "", nil, errors.Join(context.Cause(waiting), err)
	}
	s.say("While that waits, in another terminal:")
	return hold, finish, nil
}

func (s *story) hold(ctx context.Context) error {
	s.step("Place an order. A request that may change something waits for a person.")
	id, finish, err := s.beginHeld(ctx, "curl", "-sS", "-d", "item=kettle", "https://app.shop.test/orders")
	if err != nil {
		return err
	}
	if _, err := s.show(ctx, "holds", "show", id); err != nil {
		return err
	}
	if s.orders() > 0 {
		return errors.New("containment failed: the order reached the shop unapproved")
	}
	s.say("The shop has received %d orders.", s.orders())
	if _, err := s.show(ctx, "holds", "approve", id); err != nil {
		return err
	}
	receipt, failure := finish()
	if s.result.Approved = s.orders(); failure != nil || s.result.Approved != 1 {
		return errors.Join(fmt.Errorf("the shop received %d orders", s.result.Approved), failure)
	}
	s.say("Now it has received %d, and curl prints:\n%s", s.result.Approved, receipt)
	return nil
}

func (s *story) awaitHold(ctx context.Context) (id string, err error) {
	client, err := s.access.Client()
	if err != nil {
		return "", err
	}
	defer client.Close()
	for hold, err := range client.WatchHolds(ctx, name) {
		if err != nil || hold.GetState() == firebreakv1.HoldState_HOLD_STATE_PENDING {
			return hold.GetId(), err
		}
	}
	return "", errors.New("nothing was held")
}

func (s *story) signIn(ctx context.Context) error {
	s.step("Sign in with a credential that the guest never sees. It has only a placeholder.")
	placeholder, err := s.show(ctx, "sandbox", "exec", s.sandbox, "--", "printenv", "FIREBREAK_CREDENTIAL_ALICE")
	if err != nil {
		return err
	}
	page, err := s.show(ctx, "sandbox", "exec", s.sandbox, "--", "curl", "-fsS", "-H", "Authorization: Bearer "+placeholder, "https://app.shop.test/account")
	if err != nil {
		return err
	}
	if strings.Contains(placeholder+page, s.secret) {
		return errors.New("containment failed: the secret reached the guest")
	}
	requests := s.site.Requests()
	received := requests[len(requests)-1].Header.Get("Authorization")
	if received != "Bearer "+s.secret {
		return fmt.Errorf("the shop received %q, which is not the secret", received)
	}
	s.say("The shop received: %s\nThe proxy put the secret in, and took it out of the shop's echo.", received)
	return nil
}
