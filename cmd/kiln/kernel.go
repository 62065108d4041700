package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/kernel"
)

func newKernel() *cobra.Command {
	var options kernel.Options
	build := &cobra.Command{
		Use:   "build",
		Short: "Compile the tuned guest kernel",
		Long: `Compile the tuned guest kernel into the cache, unless it is there, and print its
path. It boots faster than the stock kernel that stands in for it.`,
		Example: "  kiln kernel build\n  kiln kernel build --source linux-6.12.tar.xz",
		Args:    arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			options.Progress = progress(cmd)
			built, err := kernel.Build(cmd.Context(), options)
			if err != nil {
				return err
			}
			return printLine(cmd, built.Path)
		},
	}
	build.Flags().StringVar(&options.Source, "source", "", "compile `TARBALL` instead of Debian's source package")
	return newGroup("kernel", "Build the guest kernel", withStatus(build))
}
