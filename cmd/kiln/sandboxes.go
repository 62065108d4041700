package main

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newLs() *cobra.Command {
	options := api.ListOptions{Limit: 1000}
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List sandboxes",
		Example: "  kiln ls\n  kiln rm $(kiln ls -q --state failed --label task=42)",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			var sandboxes []api.Sandbox
			for sandbox, err := range c.Sandboxes(cmd.Context(), options) {
				if api.CodeOf(err) == api.CodeNodeUnreachable && os.Getenv("KILN_NODE") == "" {
					report(cmd, err) // the other nodes' sandboxes are still worth showing
					break
				} else if err != nil {
					return err
				}
				sandboxes = append(sandboxes, sandbox)
			}
			header := []string{"ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "CREATED", "EXPIRES", "LABELS"}
			return printList(cmd, sandboxes, header, sandboxRow)
		}),
	}
	flags := cmd.Flags()
	flags.Var(choice(&options.State, api.StateRunning, api.StatePaused, api.StateFailed, api.StateUnavailable), "state", "only those in this state")
	flags.StringVar(&options.Template, "template", "", "only those of the template `NAME`")
	flags.VarP(labelsFlag(&options.Labels), "label", "l", "only those with this label")
	addListFlags(flags)
	return cmd
}

func sandboxRow(s api.Sandbox) []string {
	state := string(s.State)
	if p := s.Pressure; p != nil {
		state += fmt.Sprintf(" (%s for %s)", p.Action, p.Cause)
	} else if s.Asleep {
		state += " (asleep)"
	} else if f := s.Fetching; f != nil && f.Problem != "" {
		state += " (cannot fetch)"
	} else if f != nil {
		state += " (fetching)"
	} else if s.Durability != "" {
		state += " (" + string(s.Durability) + ")"
	}
	return []string{
		s.ID, s.Template, state, strconv.Itoa(s.CPUs), size.Format(s.MemoryBytes),
		display.When(s.CreatedAt), display.When(s.ExpiresAt), labelsCell(s.Labels),
	}
}

func labelsCell(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return display.Shorten(strings.Join(pairs, ","), 80)
}

func newInspect() *cobra.Command {
	return inspecting((*api.Client).GetSandbox, &cobra.Command{
		Use:     "inspect ID...",
		Short:   "Describe sandboxes in JSON",
		Example: "  kiln inspect $id | jq -r .state",
	})
}

func newUpdate() *cobra.Command {
	var (
		lifecycle api.Lifecycle
		access    api.Access
		set       map[string]string
		unset     []string
		size      api.Size
		boot      bool
	)
	cmd := &cobra.Command{
		Use:     "update ID",
		Short:   "Change a sandbox's size, labels or life cycle",
		Long:    "Change what the flags name, and nothing else. A new timeout or retention counts from now.\nA running sandbox takes a new size with its processes, up to its template's maximum.",
		Example: "  kiln update $id --memory 4G --cpus 4 --disk 50G\n  kiln update $id --timeout 2h --on-timeout pause\n  kiln update $id --label stage=review --auto-resume=false",
		Args:    arity(1, 1),
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().NFlag() == 0 {
				return usagef("say what to change with at least one flag")
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			flags := cmd.Flags()
			request := api.UpdateRequest{
				Access:                    access,
				Size:                      size,
				Boot:                      boot,
				TimeoutSeconds:            ifGiven(flags, "timeout", lifecycle.TimeoutSeconds),
				OnTimeout:                 ifGiven(flags, "on-timeout", lifecycle.OnTimeout),
				IdleSeconds:               ifGiven(flags, "idle", lifecycle.IdleSeconds),
				AutoResume:                ifGiven(flags, "auto-resume", lifecycle.AutoResume),
				CheckpointIntervalSeconds: ifGiven(flags, "checkpoint-every", lifecycle.CheckpointIntervalSeconds),
				RetentionSeconds:          ifGiven(flags, "retention", lifecycle.RetentionSeconds),
				SleepAfterSeconds:         ifGiven(flags, "sleep-after", lifecycle.SleepAfterSeconds),
				TimerSlackSeconds:         lifecycle.TimerSlackSeconds,
			}
			if len(set)+len(unset) > 0 {
				sandbox, err := c.GetSandbox(cmd.Context(), args[0])
				if err != nil {
					return err
				}
				request.Labels = map[string]string{}
				maps.Copy(request.Labels, sandbox.Labels)
				for _, key := range unset {
					delete(request.Labels, key)
				}
				maps.Copy(request.Labels, set)
			}
			_, err := c.UpdateSandbox(cmd.Context(), args[0], request)
			return err
		}),
	}
	flags := cmd.Flags()
	flags.VarP(labelsFlag(&set), "label", "l", "set a label")
	flags.StringArrayVar(&unset, "remove-label", nil, "remove the label `KEY`")
	addSizeFlagsOver(flags, &size, "as before")
	flags.BoolVar(&boot, "boot", false, "take the new size by a boot from the disk, giving up the processes")
	addLifecycleFlags(flags, &lifecycle)
	addAccessFlags(flags, &access)
	return cmd
}

func ifGiven[T any](flags *pflag.FlagSet, name string, value T) *T {
	if !flags.Changed(name) {
		return nil
	}
	return &value
}

func newRm() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "rm ID...",
		Short:   "Delete sandboxes",
		Long:    "Delete sandboxes, in any state, with their checkpoints.",
		Example: "  kiln rm $id\n  kiln rm -f $(kiln ls -q)",
		Args: func(cmd *cobra.Command, args []string) error {
			if force {
				return nil
			}
			return arity(1, many)(cmd, args)
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(id string) error {
				err := c.DeleteSandbox(cmd.Context(), id)
				if force && api.CodeOf(err) == api.CodeSandboxNotFound {
					return nil
				}
				return err
			})
		}),
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "succeed even if a sandbox has gone, or none is named")
	return cmd
}
