package main

import (
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
)

func newBench() *cobra.Command {
	var (
		options bench.Options
		limit   time.Duration
	)
	cmd := &cobra.Command{
		Use:   "bench [TEMPLATE]",
		Short: "Measure a node, from the client's side",
		Long: `Measure a node, from the client's side. It runs up to 50 sandboxes at once, and deletes
them all. It fails if any operation does, or if the median create with no pool takes
longer than --max-p50.`,
		Example: "  kiln bench\n  kiln bench --only create --max-p50 60ms --json",
		Args:    arity(0, 1),
		PreRunE: func(*cobra.Command, []string) error {
			switch {
			case options.Samples < 1 || limit < 0:
				return usagef("--samples and --max-p50 must be above zero")
			case limit > 0 && len(options.Only) > 0 && !slices.Contains(options.Only, "create"):
				return usagef("--max-p50 judges creates; add create to --only")
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			options.Template, options.Progress = strings.Join(args, ""), progress(cmd)
			report, err := bench.Run(cmd.Context(), c, options)
			if err != nil {
				return err
			}
			if isOn(cmd, "json") {
				err = printJSON(cmd, report)
			} else {
				err = report.Print(cmd.OutOrStdout())
			}
			if err != nil {
				return err
			}
			return report.Judge(limit)
		}),
	}
	flags := cmd.Flags()
	flags.IntVarP(&options.Samples, "samples", "n", bench.DefaultSamples, "time each single operation `N` times")
	flags.StringSliceVar(&options.Only, "only", nil, "run only these `GROUPS`: "+strings.Join(bench.Groups(), ", "))
	flags.DurationVar(&limit, "max-p50", 0, "fail if the median create takes longer")
	addJSONFlag(flags)
	return cmd
}
