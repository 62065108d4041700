package main

import (
	"bytes"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/support"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/doctor"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node"
)

func doctorOptions(config node.Config) doctor.Options {
	options := doctor.Options{DataDir: config.DataDir, Firecracker: config.Firecracker, Kernel: config.Kernel}
	if tuned := kernel.Tuned(kernel.Options{}); tuned != nil {
		options.TunedKernel = tuned.Release
	}
	return options
}

func newDoctor() *cobra.Command {
	var (
		fix, quiet         bool
		configFile, bundle string
		uses               []string
	)
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, and install what it lacks",
		Long: `Check this machine, and say what each shortcoming costs and how to mend it.
The exit status is 1 if a node could not run sandboxes here.

--bundle writes the findings, the configuration, the journal, and the node's state,
metrics and latest calls to one file for a report, with secrets removed.`,
		Example: `  kiln doctor
  kiln doctor --fix --for run,base
  kiln doctor --bundle kiln-bundle.tar.gz`,
		Args: arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			needs := make([]doctor.Need, len(uses))
			for i, use := range uses {
				known := choice(&needs[i], doctor.NeedRun, doctor.NeedBase, doctor.NeedKernel,
					doctor.NeedTest, doctor.NeedTestAll, doctor.NeedLab, doctor.NeedFirecracker)
				if err := known.Set(use); err != nil {
					return usagef("invalid argument %q for --for: %w", use, err)
				}
			}
			config, err := loadConfig(configFile)
			if err != nil && bundle == "" { // a bundle tells of it
				return err
			}
			if options := doctorOptions(config); fix {
				options.Progress = progress(cmd)
				if err := doctor.Fix(cmd.Context(), options, needs...); err != nil || quiet {
					return err
				}
			}
			findings := doctor.Check(cmd.Context(), doctorOptions(config))
			if err := cmd.Context().Err(); err != nil {
				return err
			}
			if bundle != "" {
				return writeBundle(cmd, bundle, support.Sources{Findings: findings, ConfigFile: findConfig(configFile)})
			}
			if quiet {
				findings = slices.DeleteFunc(findings, func(f doctor.Finding) bool { return f.Status == doctor.OK })
			}
			if err := printFindings(cmd, findings); err != nil {
				return err
			}
			for _, need := range needs {
				if err := doctor.Require(need); err != nil {
					return err
				}
			}
			if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Status == doctor.Fail }) {
				return exitStatus(1)
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&fix, "fix", false, "first install missing packages, and Firecracker where it can run")
	flags.StringSliceVar(&uses, "for", nil, "`USES` to be ready for: run (the default), base, kernel, test, test-all, lab, firecracker")
	flags.BoolVarP(&quiet, "quiet", "q", false, "leave out what is well; with --fix, only install")
	flags.StringVar(&configFile, "config", "", "check for the node that `FILE` configures")
	flags.StringVar(&bundle, "bundle", "", "write all that a report needs to `FILE`, a .tar.gz")
	addJSONFlag(flags)
	return cmd
}

func writeBundle(cmd *cobra.Command, file string, sources support.Sources) error {
	defer showStatus(cmd)()
	sources.Connect = func() (*api.Client, error) { return connect(cmd) }
	var content bytes.Buffer
	if err := support.Write(cmd.Context(), &content, sources); err != nil {
		return err
	}
	if err := os.WriteFile(file, content.Bytes(), 0o600); err != nil {
		return err
	}
	progress(cmd)("Wrote " + file + ". It names tenants, hosts and addresses; look through it before you send it.")
	return nil
}

func printFindings(cmd *cobra.Command, findings []doctor.Finding) error {
	if isOn(cmd, "json") {
		return printJSON(cmd, findings)
	}
	var rows [][]string
	for _, f := range findings {
		rows = append(rows, []string{string(f.Status), f.Name, f.Found})
		if f.Cost != "" {
			rows = append(rows, []string{"", "", "Cost: " + f.Cost})
		}
		if f.Remedy != "" {
			rows = append(rows, []string{"", "", "Remedy: " + f.Remedy})
		}
	}
	return display.Table(cmd.OutOrStdout(), rows)
}
