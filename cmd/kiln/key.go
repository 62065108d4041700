package main

import (
	"cmp"
	"os"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
)

func newKey() *cobra.Command {
	return newGroup("key", "Make and revoke API keys", newKeyCreate(), newKeyLs(), newKeyRevoke())
}

// actAs marks a --tenant that says who calls. Others choose lines of a log, which
// outlives a tenant, and nobody can act as one that has gone.
const actAs = "act-as"

func addTenantFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().String("tenant", "", "act as the tenant `NAME`; for operators")
	cmd.Flag("tenant").Annotations = map[string][]string{actAs: {}}
	return cmd
}

// actingAs names the tenant as which an operator calls, if any.
func actingAs(cmd *cobra.Command) string {
	if flag := cmd.Flag("tenant"); flag != nil && flag.Annotations[actAs] != nil && flag.Value.String() != "" {
		return flag.Value.String()
	}
	return os.Getenv("KILN_TENANT")
}

func newKeyCreate() *cobra.Command {
	var request api.CreateKeyRequest
	cmd := &cobra.Command{
		Use:     "create [NAME]",
		Short:   "Make a key and print it, this once",
		Example: "  kiln key create ci --tenant acme\n  kiln key create dashboard --scope read-only",
		Args:    arity(0, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) == 1 {
				request.Name = args[0]
			}
			key, err := c.CreateKey(cmd.Context(), request)
			if err != nil {
				return err
			}
			return printResult(cmd, key, key.Secret)
		}),
	}
	cmd.Flags().Var(choice(&request.Scope, api.ScopeOperator, api.ScopeTenant, api.ScopeReadOnly), "scope", "what it may do; the default is tenant")
	addJSONFlag(cmd.Flags())
	return addTenantFlag(cmd)
}

func newKeyLs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List a tenant's keys, oldest first",
		Example: "  kiln key ls --tenant acme",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			keys, err := c.ListKeys(cmd.Context())
			if err != nil {
				return err
			}
			return printList(cmd, keys, []string{"ID", "NAME", "SCOPE", "CREATED", "BY", "EXPIRES"}, func(k api.Key) []string {
				expires := "never"
				if !k.ExpiresAt.IsZero() {
					expires = display.When(k.ExpiresAt)
				}
				return []string{k.ID, k.Name, string(k.Scope), display.When(k.CreatedAt), cmp.Or(nameOf(k.Principal), k.CreatedBy), expires}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return addTenantFlag(cmd)
}

// nameOf is empty for nil.
func nameOf(p *api.Principal) string {
	if p == nil {
		return ""
	}
	return cmp.Or(p.Name, p.Subject)
}

func newKeyRevoke() *cobra.Command {
	return addTenantFlag(&cobra.Command{
		Use:     "revoke KEY_ID...",
		Short:   "Revoke keys and end their open requests",
		Example: "  kiln key revoke 9f86d081884c7d65",
		Args:    arity(1, many),
		RunE:    callEach((*api.Client).RevokeKey),
	})
}
