package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/spf13/cobra"
	"golang.org/x/oauth2"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) login() *cobra.Command {
	var issuer, clientID, file, role string
	var scopes []string
	cmd := command("login", "Exchange an OpenID Connect identity for a token, and print it", 0, 0, func(ctx context.Context, _ []string) (err error) {
		req := &firebreakv1.SignInRequest{}
		if req.Role, err = parseRole(role); err != nil {
			return err
		}
		var identity string
		if file != "" {
			identity, err = readIDToken(file)
		} else {
			identity, err = a.askInBrowser(ctx, issuer, clientID, scopes)
		}
		if err != nil {
			return err
		}
		choice, err := a.choose(identity)
		if err != nil {
			return err
		}
		req.Tenant, choice.Tenant = choice.Tenant, ""
		config, err := a.configFor(choice)
		if err != nil {
			return err
		}
		client, err := firebreak.Connect(config)
		if err != nil {
			return err
		}
		defer client.Close()
		token, secret, err := client.SignIn(ctx, req)
		if err != nil {
			return err
		}
		return a.showSecret(token, secret)
	})
	flags := cmd.Flags()
	flags.StringVar(&issuer, "issuer", "", "for a person: the identity provider's URL")
	flags.StringVar(&clientID, "client-id", "", "its public client for Firebreak, with the device flow")
	flags.StringSliceVar(&scopes, "scope", []string{"email", "profile"}, "what to ask it for, beside openid")
	flags.StringVar(&file, "id-token-file", "", `for a workload: the file with its ID token, or "-" for standard input`)
	flags.StringVar(&role, "role", "", "which, if the identity may have several")
	cmd.MarkFlagsRequiredTogether("issuer", "client-id")
	cmd.MarkFlagsOneRequired("issuer", "id-token-file")
	cmd.MarkFlagsMutuallyExclusive("issuer", "id-token-file")
	return cmd
}

var idTokenPattern = regexp.MustCompile(`^[\w-]+\.[\w-]+\.[\w-]*$`)

func readIDToken(path string) (_ string, err error) {
	file := os.Stdin
	if path != "-" {
		if file, err = os.Open(path); err != nil {
			return "", err
		}
		defer file.Close()
	}
	data, err := io.ReadAll(io.LimitReader(file, 64<<10))
	text := strings.TrimSpace(string(data))
	if err == nil && !idTokenPattern.MatchString(text) {
		err = fmt.Errorf("%s does not hold an ID token, which is three parts in base64 with dots between", file.Name())
	}
	return text, err
}

// askInBrowser uses the device flow, which works on a machine with no browser of its own.
func (a *app) askInBrowser(ctx context.Context, issuer, clientID string, scopes []string) (string, error) {
	if !strings.HasPrefix(issuer, "https://") {
		return "", fmt.Errorf("--issuer: %q is not an https URL", issuer)
	}
	ctx = oidc.ClientContext(ctx, &http.Client{Timeout: 30 * time.Second})
	provider, err := oidc.NewProvider(ctx, issuer)
	if err != nil {
		return "", fmt.Errorf("asking %s: %w", issuer, err)
	}
	config := oauth2.Config{ClientID: clientID, Endpoint: provider.Endpoint(), Scopes: append([]string{oidc.ScopeOpenID}, scopes...)}
	config.Endpoint.AuthStyle = oauth2.AuthStyleInParams
	if config.Endpoint.DeviceAuthURL == "" {
		return "", fmt.Errorf("%s does not offer the device flow; get an ID token by other means, and use --id-token-file", issuer)
	}
	device, err := config.DeviceAuth(ctx)
	if err != nil {
		return "", err
	}
	a.tell("open %s, and confirm the code %s", cmp.Or(device.VerificationURIComplete, device.VerificationURI), device.UserCode)
	granted, err := config.DeviceAccessToken(ctx, device)
	if err != nil {
		return "", err
	}
	identity, _ := granted.Extra("id_token").(string)
	if !idTokenPattern.MatchString(identity) {
		return "", fmt.Errorf("%s gave no ID token", issuer)
	}
	return identity, nil
}
