package main

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/imagebuild/host"
	"github.com/kilnvm/kiln/node"
)

func newHostBuild() *cobra.Command {
	var (
		o    host.Options
		only []string
	)
	cmd := &cobra.Command{
		Use:   "build",
		Short: "Build the appliance's disk image, update bundle and network-boot files",
		Long: `Build the appliance round this program and the kiln-guest beside it, and print
the hash of its root. It takes root, and Debian's mirror.

A host takes updates only from the key that signed its image, so keep that key.`,
		Example: `  sudo kiln host build --version 2026.1
  sudo kiln host build --version 2026.2 --only bundle --package smartmontools --files ./overlay`,
		Args: arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			o.Progress = progress(cmd)
			for _, name := range only {
				o.Only = append(o.Only, host.Output(name))
			}
			if o.SigningKey == "" {
				if o.SigningKey, err = ownSigningKey(o.Progress); err != nil {
					return err
				}
			}
			hash, err := host.Build(cmd.Context(), o)
			if err != nil {
				return err
			}
			return printLine(cmd, hash)
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.Dir, "output", "o", "dist/appliance", "write to `DIR`")
	flags.StringSliceVar(&only, "only", nil, "write only these `OUTPUTS`: raw, compressed, bundle, netboot")
	flags.StringVar(&o.Version, "version", strings.Trim(node.Version(), "()"), "call the release `NAME`")
	flags.Int64Var(&o.SectorSize, "sector-size", 512, "make the disk image for sectors of `BYTES`: 512 or 4096")
	flags.StringVar(&o.SigningKey, "signing-key", "", "sign the bundle with the Ed25519 key in `FILE` (default ~/.config/kiln/update-key.pem, made if missing)")
	flags.StringArrayVar(&o.TrustedKeys, "trust", nil, "also take updates from the public key in `FILE`")
	flags.StringVar(&o.SecureBootKey, "secure-boot-key", "", "sign the boot loader and kernel with the RSA key in `FILE`")
	flags.StringVar(&o.SecureBootCertificate, "secure-boot-cert", "", "that key's certificate, in `FILE`")
	flags.StringSliceVar(&o.Packages, "package", nil, "add Debian's package `NAME`")
	flags.StringVar(&o.Files, "files", "", "lay the files in `DIR` over the root")
	flags.StringVar(&o.Cmdline, "cmdline", "", "add `TEXT` to the kernel's command line")
	flags.StringVar(&o.Config, "config", "", "put the host config `FILE` on the ESP")
	flags.StringVar(&o.BaseImage, "base", "", "make the template base from `IMAGE`")
	flags.StringVar(&o.Firecracker, "firecracker", "", "use the Firecracker binary at `PATH`")
	flags.StringArrayVar(&o.EarlierFirecrackers, "earlier-firecracker", nil, "also carry the release at `PATH`, for its snapshots")
	return cmd
}

func ownSigningKey(say func(string)) (string, error) {
	dir, err := os.UserConfigDir()
	if err != nil {
		return "", usagef("%w; give --signing-key", err)
	}
	path := filepath.Join(dir, "kiln", "update-key.pem")
	made, err := host.EnsureSigningKey(path)
	if made {
		say("made the signing key " + path + "; keep it, or these hosts can never be updated")
	}
	return path, err
}
