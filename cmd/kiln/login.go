package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/deviceflow"
	"github.com/kilnvm/kiln/cmd/kiln/internal/endpoint"
)

func newLogin() *cobra.Command {
	var (
		request             api.SignOnRequest
		provider, tokenFile string
	)
	cmd := &cobra.Command{
		Use:   "login [URL]",
		Short: "Sign in at your organisation's provider",
		Long: `Sign in to the node at URL, by a code that you enter in a browser on any machine. URL
is by default KILN_URL, or that of the last login. A CI job or a service account gives
its own token instead. Later commands use the key, until it expires.`,
		Example: `  kiln login https://kiln.example.com
  kiln login https://kiln.example.com --token-file /var/run/secrets/kiln/token`,
		Args: arity(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			target, err := endpoint.ForLogin(os.Getenv, strings.Join(args, ""))
			if err != nil {
				return err
			}
			c, err := target.Client()
			if err != nil {
				return err
			}
			if tokenFile != "" {
				request.Token, err = readSecret(cmd, tokenFile)
			} else {
				request.Token, err = deviceflow.Run(cmd.Context(), c, provider, target.CAFile, progress(cmd))
			}
			if err != nil {
				return err
			}
			request.Token = strings.TrimSpace(request.Token)
			key, err := c.SignOn(cmd.Context(), request)
			if err != nil {
				return err
			}
			if isOn(cmd, "json") {
				return printJSON(cmd, key)
			}
			target.Key = key.Secret
			if err := endpoint.SaveLogin(os.Getenv, endpoint.Login{Endpoint: target, ExpiresAt: key.ExpiresAt}); err != nil {
				return fmt.Errorf("save the login: %w; with --json the key is printed instead", err)
			}
			if os.Getenv("KILN_API_KEY") != "" {
				progress(cmd)("kiln: KILN_API_KEY is set, and wins over this login; unset it")
			}
			return printLine(cmd, fmt.Sprintf("Signed in as %s, with the scope %s in the tenant %s, until %s",
				nameOf(key.Principal), key.Scope, key.Tenant, key.ExpiresAt.Local().Format(time.DateTime)))
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&provider, "provider", "", "the provider's `NAME`, if the node has several")
	flags.StringVar(&request.Tenant, "tenant", "", "the tenant's `NAME`, if you have a role in several")
	flags.StringVar(&tokenFile, "token-file", "", "trade the token in `FILE`, or with - on standard input")
	flags.Bool("json", false, "print the key in JSON, and save nothing")
	return cmd
}

func newLogout() *cobra.Command {
	return &cobra.Command{
		Use:     "logout",
		Short:   "Revoke and forget the key of the last login",
		Example: "  kiln logout",
		Args:    arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			login, err := endpoint.ReadLogin(os.Getenv)
			if login != nil && time.Now().Before(login.ExpiresAt) {
				var c *api.Client
				if c, err = login.Client(); err == nil {
					err = c.SignOff(cmd.Context())
				}
			}
			switch {
			case login == nil, api.CodeOf(err) == api.CodeUnauthorized:
				err = nil
			case err != nil:
				err = fmt.Errorf("the key is forgotten here, but stays good until %s: %w", login.ExpiresAt.Local().Format(time.DateTime), err)
			}
			return errors.Join(err, endpoint.ForgetLogin(os.Getenv))
		},
	}
}
