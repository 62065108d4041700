package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

func newPool() *cobra.Command {
	return newGroup("pool", "Keep guests restored ahead of their creates", newPoolSet(), newPoolLs(), newPoolRm())
}

// newPoolChange makes a verb that sends request, for the template that it is given.
func newPoolChange(cmd *cobra.Command, request *api.PoolRequest) *cobra.Command {
	cmd.Args = arity(1, 1)
	cmd.RunE = withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
		if request.Template = args[0]; !cmd.Flags().Changed("max") {
			request.Max = request.Min
		}
		return c.SetPool(cmd.Context(), *request)
	})
	flags := cmd.Flags()
	flags.IntVar(&request.CPUs, "cpus", 0, "for sandboxes with `N` CPUs")
	flags.Var(bytesFlag(&request.MemoryBytes), "memory", "for sandboxes with this much memory")
	flags.Var(bytesFlag(&request.DiskBytes), "disk", "for sandboxes with this much disk")
	return cmd
}

func newPoolSet() *cobra.Command {
	var request api.PoolRequest
	cmd := newPoolChange(&cobra.Command{
		Use:   "set TEMPLATE",
		Short: "Make a pool, or change its bounds",
		Long: `Make a pool, or change its bounds. Between them, it holds as many guests as there
were creates in the last minute. A size that is left out is the template's own.`,
		Example: "  kiln pool set base --min 4 --max 32\n  kiln pool set base --memory 4GiB --min 2",
	}, &request)
	cmd.Flags().IntVar(&request.Min, "min", 1, "hold `N` guests even with no demand")
	cmd.Flags().IntVar(&request.Max, "max", 0, "hold at most `N` (default: the same as --min)")
	return cmd
}

func newPoolRm() *cobra.Command {
	return newPoolChange(&cobra.Command{Use: "rm TEMPLATE", Short: "Remove a pool", Example: "  kiln pool rm base"}, &api.PoolRequest{})
}

func newPoolLs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List pools",
		Example: "  kiln pool ls",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			pools, err := c.ListPools(cmd.Context())
			if err != nil {
				return err
			}
			header := []string{"TEMPLATE", "TENANT", "CPUS", "MEMORY", "DISK", "READY", "MIN", "MAX", "HITS", "MISSES", "PROBLEM"}
			return printList(cmd, pools, header, func(p api.Pool) []string {
				own := func(n int64, text string) string {
					if n == 0 {
						return "-"
					}
					return text
				}
				return []string{
					p.Template, p.Tenant, own(int64(p.CPUs), fmt.Sprint(p.CPUs)), own(p.MemoryBytes, size.Format(p.MemoryBytes)), own(p.DiskBytes, size.Format(p.DiskBytes)),
					fmt.Sprint(p.Ready, "/", p.Target), fmt.Sprint(p.Min), fmt.Sprint(p.Max), fmt.Sprint(p.Hits), fmt.Sprint(p.Misses), p.Problem,
				}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}
