package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

func newTenant() *cobra.Command {
	return newGroup("tenant", "Manage tenants and their quotas",
		newTenantCreate(), newTenantLs(), newTenantInspect(), newTenantUpdate(),
		newTenantSwitch("suspend", "Refuse tenants' keys and pause their sandboxes", true),
		newTenantSwitch("reinstate", "End tenants' suspension; their sandboxes stay paused", false),
		newTenantRewrap(), newTenantRm())
}

// quotaFields has each field of a quota by the name of its flag.
func quotaFields(q *api.Quota) map[string]*int64 {
	return map[string]*int64{
		"running": &q.Running, "cpus": &q.CPUs, "memory": &q.MemoryBytes, "disk": &q.DiskBytes, "stored": &q.StoredBytes,
		"builds": &q.Builds, "volumes": &q.Volumes, "requests-per-minute": &q.RequestsPerMinute,
	}
}

func addQuotaFlags(flags *pflag.FlagSet, q *api.Quota) {
	flags.Int64Var(&q.Running, "running", 0, "the most sandboxes running at once; 0 is no bound, here and in the other quotas")
	flags.Int64Var(&q.CPUs, "cpus", 0, "the most vCPUs in running sandboxes and builds")
	flags.Var(bytesFlag(&q.MemoryBytes), "memory", "the most memory in running sandboxes and builds")
	flags.Var(bytesFlag(&q.DiskBytes), "disk", "the most that the disks of running sandboxes hold")
	flags.Var(bytesFlag(&q.StoredBytes), "stored", "the most in pauses, checkpoints, templates and volumes")
	flags.Int64Var(&q.Volumes, "volumes", 0, "the most volumes")
	flags.Int64Var(&q.Builds, "builds", 0, "the most builds at once")
	flags.Int64Var(&q.RequestsPerMinute, "requests-per-minute", 0, "the most API requests")
}

func addTenantDefaultFlags(flags *pflag.FlagSet, retention, sleepAfter *int64) {
	flags.Var(sleepAfterFlag(sleepAfter), "sleep-after", "have its sandboxes sleep once they have been quiet this long, unless they say otherwise")
	flags.Var(retentionFlag(retention), "retention", "delete its sandboxes once they have been paused or failed this long, unless they have a retention of their own")
}

func newTenantCreate() *cobra.Command {
	var request api.CreateTenantRequest
	cmd := &cobra.Command{
		Use:     "create NAME",
		Short:   "Create a tenant",
		Example: "  kiln tenant create acme --running 50 --memory 64G\n  kiln key create --tenant acme",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			request.Name = args[0]
			t, err := c.AsTenant("").CreateTenant(cmd.Context(), request)
			if err != nil {
				return err
			}
			return printResult(cmd, t, t.Name)
		}),
	}
	addQuotaFlags(cmd.Flags(), &request.Quota)
	addTenantDefaultFlags(cmd.Flags(), &request.RetentionSeconds, &request.SleepAfterSeconds)
	addJSONFlag(cmd.Flags())
	return cmd
}

func newTenantLs() *cobra.Command {
	count := func(n int64) string { return strconv.FormatInt(n, 10) }
	outOf := func(used, limit int64, format func(int64) string) string {
		if limit == 0 {
			return format(used)
		}
		return format(used) + "/" + format(limit)
	}
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List tenants, with what each holds of its quota",
		Example: "  kiln tenant ls",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			tenants, err := c.AsTenant("").ListTenants(cmd.Context())
			if err != nil {
				return err
			}
			header := []string{"NAME", "STATE", "RUNNING", "CPUS", "MEMORY", "STORED", "BUILDS", "DISK"}
			return printList(cmd, tenants, header, func(t api.Tenant) []string {
				u, q := t.Used, t.Quota
				return []string{
					t.Name, string(t.State), outOf(u.Running, q.Running, count), outOf(u.CPUs, q.CPUs, count),
					outOf(u.MemoryBytes, q.MemoryBytes, size.Format), outOf(u.StoredBytes, q.StoredBytes, size.Format), outOf(u.Builds, q.Builds, count),
					outOf(u.DiskBytes, q.DiskBytes, size.Format),
				}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

// forEachTenant is a verb that names its tenants, and so ignores KILN_TENANT.
func forEachTenant(act func(cmd *cobra.Command, c *api.Client, name string) error) func(*cobra.Command, []string) error {
	return withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
		return forEach(cmd, args, func(name string) error { return act(cmd, c.AsTenant(""), name) })
	})
}

func newTenantInspect() *cobra.Command {
	get := func(c *api.Client, ctx context.Context, name string) (*api.Tenant, error) {
		return c.AsTenant("").GetTenant(ctx, name)
	}
	return inspecting(get, &cobra.Command{
		Use:     "inspect NAME...",
		Short:   "Describe tenants in JSON",
		Example: "  kiln tenant inspect acme | jq .quota",
	})
}

func newTenantUpdate() *cobra.Command {
	var (
		given                 api.Quota
		retention, sleepAfter int64
	)
	cmd := &cobra.Command{
		Use:     "update NAME...",
		Short:   "Change the quotas or the defaults that are given, and keep the rest",
		Example: "  kiln tenant update acme --running 100 --stored 0",
		Args:    arity(1, many),
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().NFlag() == 0 {
				return usagef("give at least one quota to change, a retention, or --sleep-after")
			}
			return nil
		},
		RunE: forEachTenant(func(cmd *cobra.Command, c *api.Client, name string) error {
			t, err := c.GetTenant(cmd.Context(), name)
			if err != nil {
				return err
			}
			for flag, field := range quotaFields(&t.Quota) {
				if cmd.Flags().Changed(flag) {
					*field = *quotaFields(&given)[flag]
				}
			}
			_, err = c.UpdateTenant(cmd.Context(), name, api.UpdateTenantRequest{
				Quota: &t.Quota, RetentionSeconds: ifGiven(cmd.Flags(), "retention", retention), SleepAfterSeconds: ifGiven(cmd.Flags(), "sleep-after", sleepAfter),
			})
			return err
		}),
	}
	addQuotaFlags(cmd.Flags(), &given)
	addTenantDefaultFlags(cmd.Flags(), &retention, &sleepAfter)
	return cmd
}

func newTenantSwitch(verb, short string, suspended bool) *cobra.Command {
	return &cobra.Command{
		Use:     verb + " NAME...",
		Short:   short,
		Example: "  kiln tenant " + verb + " acme",
		Args:    arity(1, many),
		RunE: forEachTenant(func(cmd *cobra.Command, c *api.Client, name string) error {
			_, err := c.UpdateTenant(cmd.Context(), name, api.UpdateTenantRequest{Suspended: &suspended})
			return err
		}),
	}
}

func newTenantRm() *cobra.Command {
	var detach bool
	cmd := &cobra.Command{
		Use:   "rm NAME...",
		Short: "Delete tenants and all that they have",
		Long: `Delete tenants with their keys, sandboxes, templates and secrets, here and in the
store, and wait until that is done. Interrupting the wait does not stop it.`,
		Example: "  kiln tenant rm acme",
		Args:    arity(1, many),
		RunE: forEachTenant(func(cmd *cobra.Command, c *api.Client, name string) error {
			if err := c.DeleteTenant(cmd.Context(), name); err != nil || detach {
				return err
			}
			return awaitDeletion(cmd.Context(), c, name, progress(cmd))
		}),
	}
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "return once the deletion has begun")
	return cmd
}

func awaitDeletion(ctx context.Context, c *api.Client, name string, note func(string)) error {
	for delay := ""; ; time.Sleep(200 * time.Millisecond) {
		t, err := c.GetTenant(ctx, name)
		if api.CodeOf(err) == api.CodeTenantNotFound {
			return nil
		}
		if err != nil || t.State != api.TenantDeleting {
			return err
		}
		if t.Delay != delay {
			delay = t.Delay
			note("Still deleting " + name + ": " + delay)
		}
	}
}

func newTenantRewrap() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rewrap NAME",
		Short:   "Wrap a tenant's data keys by the latest version of its key in a KMS",
		Example: "  vault write -f transit/keys/kiln/rotate\n  kiln tenant rewrap acme",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			r, err := c.AsTenant("").RewrapTenant(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			return printResult(cmd, r, fmt.Sprintf("Version %d of the key opens all the tenant's data; data keys: %d", r.KeyVersion, r.DataKeys))
		}),
	}
	addJSONFlag(cmd.Flags())
	return cmd
}
