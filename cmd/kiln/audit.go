package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newAudit() *cobra.Command {
	var options api.AuditOptions
	cmd := &cobra.Command{
		Use:     "audit [ID]",
		Short:   "Print the calls to a node's API, oldest first",
		Long:    "Print who called the node, about one sandbox or anything. That includes the E2B SDKs'\ncommands and file calls. It needs an operator's key.",
		Example: "  kiln audit --since 1h\n  kiln audit $id\n  kiln audit --key 3f9a1c0e5b7d2468 --json",
		Args:    arity(0, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) == 1 {
				options.Sandbox = args[0]
			}
			return printStream(cmd, c.Audit(cmd.Context(), options), func(e api.AuditEntry) []string {
				words := []string{e.Time.Format(time.RFC3339), e.Request, cmp.Or(e.Tenant, "-"), cmp.Or(e.Key, "-"), e.Client, fmt.Sprint(e.Status), e.Method + " " + e.Path, e.File}
				if e.Operation == "create-sandbox" || e.Port != 0 {
					words = append(words, e.Sandbox)
				}
				return append(words, nameOf(e.Principal), omitted(e.Omitted))
			})
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Tenant, "tenant", "", "only calls made as the tenant `NAME`")
	flags.StringVar(&options.Key, "key", "", "only calls with the key that has this `ID`")
	flags.StringVar(&options.Principal, "principal", "", "only calls of whoever signed on with this subject or `NAME`")
	flags.StringVar(&options.Request, "request", "", "only the call with this `ID`")
	addRangeFlags(flags, &options.Since, &options.Until)
	addJSONLinesFlag(flags)
	return cmd
}
