package main

import (
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/transfer"
	"github.com/kilnvm/kiln/internal/size"
)

func newVolume() *cobra.Command {
	return newGroup("volume", "Keep files that outlive sandboxes", newVolumeCreate(), newVolumeLs(),
		inspecting((*api.Client).GetVolume, &cobra.Command{Use: "inspect NAME...", Short: "Describe volumes in JSON", Example: "  kiln volume inspect work | jq -r .writer"}),
		newVolumeFork(), newVolumeCp(), newVolumeRelease(), newVolumeRm())
}

func addVolumeFlag(flags *pflag.FlagSet, mounts *[]api.Mount) {
	flags.Func("volume", "mount a volume, as `NAME:/PATH` or NAME:/PATH:ro; repeat it for more", func(text string) error {
		name, rest, _ := strings.Cut(text, ":")
		path, readOnly := strings.CutSuffix(rest, ":ro")
		if !readOnly {
			path = strings.TrimSuffix(path, ":rw")
		}
		if name == "" || !strings.HasPrefix(path, "/") || strings.Contains(path, ":") || strings.ContainsAny(name, "/.~") {
			return errors.New("write NAME:/PATH or NAME:/PATH:ro, with the name of a volume; `kiln volume cp` puts a local folder in one")
		}
		if path != "/" {
			path = strings.TrimSuffix(path, "/")
		}
		*mounts = append(*mounts, api.Mount{Volume: name, Path: path, ReadOnly: readOnly})
		return nil
	})
}

func newVolumeCreate() *cobra.Command {
	var request api.VolumeRequest
	cmd := &cobra.Command{
		Use:   "create NAME",
		Short: "Create an empty volume",
		Long: `Create an empty volume. It is a disk for one sandbox to write or for any number to
read. With --shared it is a folder that any number write at once.`,
		Example: "  kiln volume create work\n  kiln create base --volume work:/work\n  kiln volume create results --shared --size 100G",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			request.Name = args[0]
			volume, err := c.CreateVolume(cmd.Context(), request)
			if err != nil {
				return err
			}
			return printResult(cmd, volume, volume.Name)
		}),
	}
	cmd.Flags().Var(bytesFlag(&request.SizeBytes), "size", "the most that it can hold (default 10G)")
	cmd.Flags().BoolVar(&request.Shared, "shared", false, "let many sandboxes write it at once")
	addJSONFlag(cmd.Flags())
	return cmd
}

func newVolumeLs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List volumes",
		Example: "  kiln volume ls",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			volumes, err := c.ListVolumes(cmd.Context())
			if err != nil {
				return err
			}
			return printList(cmd, volumes, []string{"NAME", "KIND", "SIZE", "SAVED", "WRITER", "USERS"}, func(v api.Volume) []string {
				kind := "disk"
				if v.Shared {
					kind = "shared"
				}
				return []string{v.Name, kind, size.Format(v.SizeBytes), size.Format(v.SavedBytes), v.Writer, strconv.Itoa(len(v.Users))}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func newVolumeFork() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "fork NAME NEW",
		Short:   "Copy a volume, at once",
		Long:    "Make a volume with the present content of another, which may be in use. The two share their data until it changes.",
		Example: "  kiln volume fork work experiment",
		Args:    arity(2, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			volume, err := c.ForkVolume(cmd.Context(), args[0], api.ForkVolumeRequest{Name: args[1]})
			if err != nil {
				return err
			}
			return printResult(cmd, volume, volume.Name)
		}),
	}
	addJSONFlag(cmd.Flags())
	return cmd
}

func newVolumeCp() *cobra.Command {
	var (
		options  transfer.Options
		from, to transfer.Place
	)
	cmd := &cobra.Command{
		Use:   "cp SOURCE DESTINATION",
		Short: "Copy files into or out of a volume",
		Long: `Copy a file or folder by the rules of "kiln cp". One side is NAME:PATH, and
PATH starts at the top of the volume. While a sandbox writes a volume that is not
shared, copy through that sandbox.`,
		Example: "  kiln volume cp ./dataset/. data:/\n  kiln volume cp results:/report.csv .",
		Args:    arity(2, 2),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if from, to, err = transfer.ParseVolumePlaces(args[0], args[1]); err != nil {
				return usageError{err}
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			options.In, options.Out = cmd.InOrStdin(), cmd.OutOrStdout()
			options.Warn = func(line string) { progress(cmd)("kiln: " + line) }
			return transfer.CopyVolume(cmd.Context(), c, from, to, options)
		}),
	}
	cmd.Flags().BoolVarP(&options.FollowLink, "follow-link", "L", false, "if SOURCE is a symbolic link, copy what it points to")
	cmd.Flags().StringVarP(&options.User, "user", "u", "", "give what is copied in to `UID[:GID]` (default 1000:1000)")
	return withStatus(cmd)
}

func newVolumeRelease() *cobra.Command {
	return &cobra.Command{
		Use:   "release NAME...",
		Short: "Take volumes from sandboxes that were lost with their node",
		Long: `Take volumes from those of their sandboxes that no node answers for. Each goes back
to what was last saved of it, and whatever such a sandbox wrote since is lost, even if
its node returns.`,
		Example: "  kiln volume release work",
		Args:    arity(1, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(name string) error { return c.ReleaseVolume(cmd.Context(), name) })
		}),
	}
}

func newVolumeRm() *cobra.Command {
	return &cobra.Command{
		Use:     "rm NAME...",
		Short:   "Delete volumes that no sandbox has",
		Example: "  kiln volume rm work",
		Args:    arity(1, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(name string) error { return c.DeleteVolume(cmd.Context(), name) })
		}),
	}
}
