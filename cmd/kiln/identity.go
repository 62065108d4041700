package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/durable"
)

// fieldFlag sets a field of a setting, and makes that if it is the first.
func fieldFlag[T any](kind string, setting **T, field func(*T) *string) parsedFlag {
	return parsedFlag{kind, func(text string) error {
		*setting = cmp.Or(*setting, new(T))
		*field(*setting) = text
		return nil
	}}
}

// addLoginFlags has those by which a sandbox reaches a cloud or Vault. In an update, each kind is
// replaced as a whole.
func addLoginFlags(flags *pflag.FlagSet, a *api.Access) {
	flags.Var(fieldFlag("ARN", &a.AWS, func(s *api.AWSAccess) *string { return &s.Role }), "aws-role", "sign its requests to AWS as this role, which trusts its identity")
	flags.Var(fieldFlag("SECRET", &a.AWS, func(s *api.AWSAccess) *string { return &s.Secret }), "aws-key", "sign them with the key in this secret instead")
	flags.Var(fieldFlag("REGION", &a.AWS, func(s *api.AWSAccess) *string { return &s.Region }), "aws-region", "its default region")
	flags.Var(parsedFlag{"HOST", func(host string) error {
		a.AWS = cmp.Or(a.AWS, &api.AWSAccess{})
		a.AWS.Hosts = append(a.AWS.Hosts, strings.Split(host, ",")...)
		return nil
	}}, "aws-host", "sign for this host, and not for all of AWS's")
	flags.Var(fieldFlag("URL", &a.AWS, func(s *api.AWSAccess) *string { return &s.STS }), "aws-sts", "ask this STS for the role, and not AWS's")
	flags.Var(fieldFlag("NAME", &a.Google, func(s *api.GoogleAccess) *string { return &s.Provider }), "google-provider", "log it in to Google Cloud by this provider of a workload identity pool")
	flags.Var(fieldFlag("EMAIL", &a.Google, func(s *api.GoogleAccess) *string { return &s.ServiceAccount }), "google-service-account", "act there as this service account")
	flags.Var(fieldFlag("URL", &a.Vault, func(s *api.VaultAccess) *string { return &s.Address }), "vault-address", "log it in to this Vault")
	flags.Var(fieldFlag("ROLE", &a.Vault, func(s *api.VaultAccess) *string { return &s.Role }), "vault-role", "with this role")
	flags.Var(fieldFlag("PATH", &a.Vault, func(s *api.VaultAccess) *string { return &s.Mount }), "vault-mount", "at this JWT login, if not jwt")
	flags.Var(fieldFlag("NAME", &a.Vault, func(s *api.VaultAccess) *string { return &s.Namespace }), "vault-namespace", "in this namespace")
	flags.StringArrayVar(&a.TokenLabels, "token-label", nil, "have its identity tokens name the label `KEY`")
}

// addTokenFlag is not for an update, where it would replace all header rules.
func addTokenFlag(flags *pflag.FlagSet, a *api.Access) {
	flags.Var(parsedFlag{"HOST[=AUDIENCE]", func(text string) error {
		host, audience, _ := strings.Cut(text, "=")
		if host == "" {
			return errors.New("write a host, or HOST=AUDIENCE")
		}
		a.Tokens = append(a.Tokens, api.IdentityToken{Name: host, Audience: cmp.Or(audience, "https://"+host)})
		a.HeaderRules = append(a.HeaderRules, api.HeaderRule{Host: host, Headers: map[string]string{"Authorization": "Bearer ${token:" + host + "}"}})
		return nil
	}}, "token-for", "put its identity token into its HTTPS requests to a host; the default audience is https://HOST")
}

func newIdentity() *cobra.Command {
	return newGroup("identity", "Look after the issuer of sandboxes' identity tokens", newIdentityShow(), newIdentityExport(), newIdentityRotate())
}

func printIdentity(cmd *cobra.Command, i *api.Identity, err error) error {
	if err != nil {
		return err
	}
	if isOn(cmd, "json") {
		return printJSON(cmd, i)
	}
	rows := [][]string{{"Issuer", cmp.Or(i.Issuer, "none; the operator sets it under [identity]")}, {"Subjects", i.Subject}, {"project_id", i.TenantID}}
	for _, key := range i.Keys {
		text := key.ID + ", " + key.State
		if !key.Until.IsZero() {
			text += " until " + key.Until.Format("2006-01-02 15:04 MST")
		}
		rows = append(rows, []string{"Key", text})
	}
	return display.Table(cmd.OutOrStdout(), rows)
}

func newIdentityShow() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "show",
		Short:   "Print what a cloud needs to trust a tenant's sandboxes",
		Example: "  kiln identity show --tenant acme",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			i, err := c.Identity(cmd.Context())
			return printIdentity(cmd, i, err)
		}),
	}
	addJSONFlag(cmd.Flags())
	return addTenantFlag(cmd)
}

func newIdentityExport() *cobra.Command {
	return &cobra.Command{
		Use:     "export DIR",
		Short:   "Write the issuer's two documents, to be served from its URL",
		Long:    "Write the issuer's two documents below DIR/.well-known, for a fleet that its verifiers\ncannot reach. They hold no secret, and serve until the second rotation from now.",
		Example: "  kiln identity export site && aws s3 sync site s3://my-issuer",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			for _, path := range []string{api.KeySetPath, api.DiscoveryPath} {
				content, err := c.IssuerDocument(cmd.Context(), path)
				if err != nil {
					return err
				}
				file := filepath.Join(args[0], path)
				if err := cmp.Or(os.MkdirAll(filepath.Dir(file), 0o755), durable.WriteFile(file, content, 0o644)); err != nil {
					return fmt.Errorf("export the documents: %w", err)
				}
			}
			return nil
		}),
	}
}

func newIdentityRotate() *cobra.Command {
	var request api.RotateIssuerRequest
	cmd := &cobra.Command{
		Use:     "rotate",
		Short:   "Sign with the next key from now on",
		Example: "  kiln identity rotate\n  kiln identity rotate --revoke",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			i, err := c.RotateIssuer(cmd.Context(), request)
			return printIdentity(cmd, i, err)
		}),
	}
	cmd.Flags().BoolVar(&request.Revoke, "revoke", false, "withdraw all keys and their tokens at once, as after a leak")
	addJSONFlag(cmd.Flags())
	return cmd
}
