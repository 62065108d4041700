package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newUsage() *cobra.Command {
	var options api.UsageOptions
	cmd := &cobra.Command{
		Use:     "usage [ID]",
		Short:   "Sum what a tenant or a sandbox has used",
		Long:    "Sum what a tenant or a sandbox has used, by default since the start of the month in UTC.",
		Example: "  kiln usage --by-sandbox --from 24h\n  kiln usage --by-label job\n  kiln usage --all --from 2026-11-01 --to 2026-12-01 --json",
		Args:    arity(0, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) == 1 {
				options.Sandbox, options.BySandbox = args[0], true
			}
			usage, err := c.Usage(cmd.Context(), options)
			if err != nil {
				return err
			}
			if isOn(cmd, "json") {
				return printJSON(cmd, usage)
			}
			rows := [][]string{{"USED BY", "VCPU-HOURS", "MEMORY GIB-HOURS", "STORED GIB-HOURS", "EGRESS", "ASLEEP GIB-HOURS"}}
			for _, line := range usage.Lines {
				name := line.Tenant
				if line.Sandbox != "" {
					name += " sandbox " + line.Sandbox
				} else if line.Template != "" {
					name += " template " + line.Template
				} else if line.Volume != "" {
					name += " volume " + line.Volume
				}
				if line.Label != "" {
					name += " " + options.ByLabel + "=" + line.Label
				} else if options.ByLabel != "" {
					name += " with no " + options.ByLabel
				}
				rows = append(rows, usageRow(name, line.Amounts))
			}
			return display.Table(cmd.OutOrStdout(), append(rows, usageRow("Total", usage.Total)))
		}),
	}
	flags := cmd.Flags()
	flags.Var(instantFlag(&options.From), "from", "the start: a date in UTC, a time in RFC 3339, or how long ago")
	flags.Var(instantFlag(&options.To), "to", "the end, which is not included; the default is now")
	flags.BoolVar(&options.BySandbox, "by-sandbox", false, "a line for each sandbox and template")
	flags.StringVar(&options.ByLabel, "by-label", "", "a line for each value of the label `KEY`")
	flags.BoolVar(&options.AllTenants, "all", false, "every tenant, deleted ones too; for operators")
	addJSONFlag(flags)
	return addTenantFlag(cmd)
}

func usageRow(name string, a api.Amounts) []string {
	hours := func(seconds float64) string { return fmt.Sprintf("%.3f", seconds/3600) }
	const gib = 1 << 30
	return []string{name, hours(a.CPUSeconds), hours(a.MemoryByteSeconds / gib), hours(a.StoredByteSeconds / gib), size.Format(a.EgressBytes), hours(a.AsleepMemoryByteSeconds / gib)}
}

// instantFlag is a date, a time, or a duration before now.
func instantFlag(to *time.Time) parsedFlag {
	return parsedFlag{"time", func(text string) (err error) {
		for _, layout := range []string{time.DateOnly, time.RFC3339} {
			if *to, err = time.Parse(layout, text); err == nil {
				return nil
			}
		}
		// A bare number is more likely a year or a Unix time than seconds ago.
		ago, err := parseSeconds(text)
		if err != nil || text[len(text)-1] <= '9' {
			return errors.New("write a time such as 2026-11-01, 2026-11-01T09:30:00Z, or 7d for a week ago")
		}
		*to = time.Now().Add(-time.Duration(ago * float64(time.Second)))
		return nil
	}}
}
