package main

import (
	"maps"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

func newUpdate() *cobra.Command {
	var (
		lifecycle api.Lifecycle
		access    api.Access
		set       map[string]string
		unset     []string
	)
	cmd := &cobra.Command{
		Use:     "update ID",
		Short:   "Change a sandbox's labels or life cycle",
		Long:    "Change what the flags name, and nothing else. A new timeout or retention counts from now.",
		Example: "  kiln update $id --timeout 2h --on-timeout pause\n  kiln update $id --label stage=review --auto-resume=false",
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
				TimeoutSeconds:            ifGiven(flags, "timeout", lifecycle.TimeoutSeconds),
				OnTimeout:                 ifGiven(flags, "on-timeout", lifecycle.OnTimeout),
				IdleSeconds:               ifGiven(flags, "idle", lifecycle.IdleSeconds),
				AutoResume:                ifGiven(flags, "auto-resume", lifecycle.AutoResume),
				CheckpointIntervalSeconds: ifGiven(flags, "checkpoint-every", lifecycle.CheckpointIntervalSeconds),
				RetentionSeconds:          ifGiven(flags, "retention", lifecycle.RetentionSeconds),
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
