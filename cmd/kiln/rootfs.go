package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/rootfs"
)

const imageHelp = `IMAGE is a registry reference, oci:DIR, oci-archive:FILE or docker-archive:FILE.
Registries get the credentials that "docker login" saved.`

func newRootfs() *cobra.Command {
	var (
		out     string
		options rootfs.Options
	)
	build := &cobra.Command{
		Use:     "build IMAGE -o FILE",
		Short:   "Convert a container image to an ext4 disk",
		Long:    "Convert a container image to an ext4 disk. This needs neither root nor a node.\n\n" + imageHelp,
		Example: "  kiln rootfs build python:3.13-slim -o python.ext4",
		Args:    arity(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if out == "" {
				return usagef("name the disk to write with -o FILE")
			}
			options.Progress = progress(cmd)
			image, err := rootfs.Build(cmd.Context(), args[0], out, options)
			if err != nil {
				return err
			}
			summary := fmt.Sprintf("%s: %s, %d entries, from %s", out, size.Format(image.Size), image.Entries, image.Digest)
			return printLine(cmd, summary)
		},
	}
	build.Flags().StringVarP(&out, "output", "o", "", "write the disk to `FILE`")
	build.Flags().StringVar(&options.Platform, "platform", "", "choose the image for `OS/ARCH` instead of this machine's")
	return newGroup("rootfs", "Convert container images to disks", withStatus(build))
}
