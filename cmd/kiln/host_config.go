package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/endpoint"
	"github.com/kilnvm/kiln/cmd/kiln/internal/hostwait"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/textfile"
	"github.com/kilnvm/kiln/node"
)

func newHostNewKey() *cobra.Command {
	return &cobra.Command{
		Use:     "new-key",
		Short:   "Make an operator's key for a host config",
		Long:    "Print a new key, and on standard error the line of config that makes it the operator's.",
		Example: "  (umask 077; kiln host new-key >operator.key 2>rack1.toml)",
		Args:    arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			key, hash := node.NewKey()
			fmt.Fprintf(cmd.ErrOrStderr(), "operator_key_sha256 = %q\n", hash)
			return printLine(cmd, key)
		},
	}
}

func newHostCheckConfig() *cobra.Command {
	return &cobra.Command{
		Use:     "check-config FILE...",
		Short:   "Check a host config, with no host",
		Long:    "Check a host config as every machine that it could serve would read it.",
		Example: "  kiln host check-config rack1.toml",
		Args:    arity(1, many),
		RunE: func(cmd *cobra.Command, args []string) error {
			return forEach(cmd, args, func(file string) error {
				text, err := os.ReadFile(file)
				if err != nil {
					return err
				}
				rack, err := hostconfig.Parse(file, text, node.CheckConfig)
				if err != nil {
					return err
				}
				if err := rack.CheckInstall(); err != nil {
					fmt.Fprintf(cmd.ErrOrStderr(), "Warning: a new host would refuse %s: %v\n", file, err)
				}
				return printLine(cmd, fmt.Sprintf("%s is valid; machines with settings of their own: %d", file, rack.Machines()))
			})
		},
	}
}

func newHostApplyConfig() *cobra.Command {
	var (
		request                api.ApplyConfigRequest
		newURL, newFingerprint string
		noConfirm              bool
	)
	cmd := &cobra.Command{
		Use:   "apply-config FILE",
		Short: "Give an appliance a new config",
		Long: `Have the host try a config, and confirm it once it is applied. A config that is not
confirmed in time is taken back, so one that cuts the host off does no lasting harm.

If the config changes the host's address, or goes from HTTP to HTTPS or back, give
--new-url. If it changes the certificate's key, give --new-fingerprint, which may be
empty for a certificate that an authority has signed. If it changes the operator's key,
set KILN_NEW_API_KEY.`,
		Example: "  kiln host apply-config rack1.toml\n  kiln host apply-config rack1.toml --new-url https://192.0.2.11:7070",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			text, err := textfile.Read(args[0])
			if err != nil {
				return err
			}
			if !utf8.Valid(text) {
				return fmt.Errorf("%s is not UTF-8 text; save it as UTF-8", args[0])
			}
			next, err := endpoint.Find(os.Getenv, localDataDirs(), node.Locate)
			if err != nil {
				return err
			}
			next.URL, next.Key = cmp.Or(newURL, next.URL), cmp.Or(os.Getenv("KILN_NEW_API_KEY"), next.Key)
			if cmd.Flags().Changed("new-fingerprint") || strings.HasPrefix(newURL, "http:") {
				next.Fingerprints = newFingerprint
			}
			confirmer, err := next.Client()
			if err != nil {
				return err
			}
			request.Config = string(text)
			tried, err := c.ApplyHostConfig(cmd.Context(), request)
			if err == nil && !noConfirm {
				progress(cmd)("Waiting to reach the host under its new config")
				err = hostwait.Confirm(cmd.Context(), c, confirmer, tried.SHA256, request.ConfirmWithinSeconds)
			}
			if err != nil {
				return err
			}
			return printLine(cmd, tried.SHA256)
		}),
	}
	flags := cmd.Flags()
	flags.Var(secondsFlag(&request.ConfirmWithinSeconds), "within", "how long the host waits for the confirmation (default 2m)")
	flags.StringVar(&newURL, "new-url", "", "confirm at `URL`")
	flags.StringVar(&newFingerprint, "new-fingerprint", "", "pin `FINGERPRINT` when confirming, in place of KILN_FINGERPRINT")
	flags.BoolVar(&noConfirm, "no-confirm", false, "leave that to kiln host confirm-config")
	return cmd
}

func newHostConfirmConfig() *cobra.Command {
	return &cobra.Command{
		Use:     "confirm-config",
		Short:   "Keep the config that an appliance is trying",
		Example: "  kiln host apply-config --no-confirm --within 10m rack1.toml\n  KILN_URL=https://192.0.2.11:7070 kiln host confirm-config",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			return c.ConfirmHostConfig(cmd.Context(), api.ConfirmConfigRequest{})
		}),
	}
}
