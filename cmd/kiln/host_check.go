package main

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/hostwait"
	"github.com/kilnvm/kiln/internal/hostcheck"
)

func newHostCheck() *cobra.Command {
	var request api.HostCheckRequest
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Try a server as a sandbox host, and print a report",
		Long: `Run the conformance and containment suites, kiln bench, a burst of creates and a large
guest, and print one report with a verdict for each. The exit status is 1 if any fails.

An appliance checks itself, so this works from anywhere. On any other host, run it there
as root. It loads the whole host, so run it before the host has work.`,
		Example: "  kiln host check >report.txt\n  kiln host check --only bench,burst --json",
		Args:    arity(0, 0),
		PreRunE: func(*cobra.Command, []string) error { return hostcheck.Validate(request) },
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			var last string
			say := func(sofar api.HostCheck) {
				if sofar.Running != last {
					last = sofar.Running
					progress(cmd)("Checking " + last)
				}
			}
			report, err := hostwait.Check(cmd.Context(), c, request, say)
			if api.CodeOf(err) == api.CodeNotAppliance {
				report, err = checkThisHost(cmd.Context(), request, say)
			}
			if err == nil && isOn(cmd, "json") {
				err = printJSON(cmd, report)
			} else if err == nil {
				err = hostcheck.Print(cmd.OutOrStdout(), report)
			}
			if err == nil && !hostcheck.Passed(report) {
				return exitStatus(1)
			}
			return err
		}),
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&request.Only, "only", nil, "run only these `CHECKS`: "+strings.Join(hostcheck.Names(), ", "))
	flags.StringVar(&request.Template, "template", "", "start the sandboxes from `TEMPLATE` (default base)")
	flags.IntVarP(&request.Samples, "samples", "n", 0, "time each single operation `N` times (default 30)")
	flags.IntVar(&request.Creates, "creates", 0, "make `N` sandboxes in the burst (default 10000)")
	flags.Var(bytesFlag(&request.MemoryBytes), "memory", "the large guest's (default 64G, or half of what is free)")
	addJSONFlag(flags)
	return cmd
}

func checkThisHost(ctx context.Context, request api.HostCheckRequest, progress func(api.HostCheck)) (api.HostCheck, error) {
	if os.Getenv("KILN_URL")+os.Getenv("KILN_NODE") != "" || os.Geteuid() != 0 {
		return api.HostCheck{}, errors.New("only an appliance checks itself; on any other host run `sudo kiln host check` there, with no KILN_URL or KILN_NODE")
	}
	config, err := loadConfig("")
	if err != nil {
		return api.HostCheck{}, err
	}
	found, err := findNode()
	if err != nil {
		return api.HostCheck{}, err
	}
	c, err := found.Client()
	if err != nil {
		return api.HostCheck{}, err
	}
	return hostcheck.Host{Client: c, Doctor: doctorOptions(config), Progress: progress}.Run(ctx, request)
}
