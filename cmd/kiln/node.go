package main

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/cmd/kiln/internal/notify"
	"github.com/kilnvm/kiln/node"
)

const (
	systemConfig  = "/etc/kiln/node.toml"
	systemDataDir = "/var/lib/kiln"
)

func newNode() *cobra.Command {
	var (
		configFile, logFormat string
		verbose               bool
		given                 node.Config
	)
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Serve sandboxes on this machine",
		Long: `Serve sandboxes on this machine, until SIGINT or SIGTERM. Sandboxes go on running
when the node stops, and the next node on the same data folder takes them over.

Flags win over KILN_DATA_DIR, which wins over the configuration file.`,
		Example: `  kiln node
  kiln node --data-dir /srv/kiln --listen 127.0.0.1:8080 --vmm firecracker
  KILN_CLUSTER_SECRET=... kiln node --store s3://kiln/fleet --gossip :7946 --join 192.0.2.10`,
		Args: arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := loadConfig(configFile)
			if err != nil {
				return err
			}
			override(&config.DataDir, given.DataDir)
			override(&config.Listen, given.Listen)
			override(&config.OperatorListen, given.OperatorListen)
			override(&config.Ingress.Listen, given.Ingress.Listen)
			override(&config.Ingress.Domain, given.Ingress.Domain)
			override(&config.VMM, given.VMM)
			override(&config.Firecracker, given.Firecracker)
			override(&config.Kernel, given.Kernel)
			override(&config.Store, given.Store)
			override(&config.Cluster.Gossip, given.Cluster.Gossip)
			override(&config.Cluster.Advertise, given.Cluster.Advertise)
			override(&config.Cluster.Secret, os.Getenv("KILN_CLUSTER_SECRET"))
			if given.Cluster.Join != nil {
				config.Cluster.Join = given.Cluster.Join
			}
			if given.Cluster.Labels != nil {
				config.Cluster.Labels = given.Cluster.Labels
			}
			config.Sentinel = config.Sentinel || given.Sentinel
			level := slog.LevelInfo
			if verbose {
				level = slog.LevelDebug
			}
			log := notify.NewLog(cmd.ErrOrStderr(), level)
			if logFormat == "json" {
				log = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: level}))
			}
			if config.Sockets, err = notify.Sockets(); err != nil {
				return err
			}

			systemd := notify.Open(log)
			config.ShutdownProgress = systemd.Pausing
			n, err := node.Start(cmd.Context(), config, log)
			if err != nil {
				return err
			}
			stopping := systemd.Ready(n.URL())
			select {
			case <-cmd.Context().Done():
			case err = <-n.Done():
			}
			stopping()
			if systemd.EndsVMs() {
				return errors.Join(err, n.Shutdown(context.WithoutCancel(cmd.Context())))
			}
			return errors.Join(err, n.Close())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&configFile, "config", "", "read settings from `FILE` (default "+systemConfig+", if it exists)")
	flags.StringVar(&given.DataDir, "data-dir", "", "keep state in `DIR` (default "+node.DefaultConfig().DataDir+")")
	flags.StringVar(&given.Listen, "listen", "", "serve the API at `ADDRESS` (default "+node.DefaultConfig().Listen+")")
	flags.StringVar(&given.OperatorListen, "operator-listen", "", "take operators' keys only at `ADDRESS`")
	flags.StringVar(&given.Ingress.Listen, "ingress-listen", "", "serve sandboxes' ports only at `ADDRESS`")
	flags.StringVar(&given.Ingress.Domain, "ingress-domain", "", "name sandboxes' ports PORT-ID.`DOMAIN` (default localhost)")
	flags.Var(choice(&given.VMM, "auto", "firecracker", "qemu"), "vmm", "what runs the guests (default auto)")
	flags.StringVar(&given.Firecracker, "firecracker", "", "use the Firecracker binary at `PATH`")
	flags.StringVar(&given.Kernel, "kernel", "", "bake templates with the ELF kernel at `PATH`")
	flags.BoolVar(&given.Sentinel, "sentinel", false, "keep a snapshot on which to try the host's next kernel")
	flags.StringVar(&given.Store, "store", "", "keep snapshots at `URL`, file://DIR or s3://BUCKET/PREFIX")
	flags.StringVar(&given.Cluster.Gossip, "gossip", "", "be in a fleet, and gossip at `ADDRESS`; needs KILN_CLUSTER_SECRET")
	flags.StringSliceVar(&given.Cluster.Join, "join", nil, "find the fleet at `ADDRESS` or DNS name; may be repeated")
	flags.StringVar(&given.Cluster.Advertise, "advertise", "", "have other nodes gossip to `ADDRESS`, if they cannot reach --gossip's")
	flags.StringToStringVar(&given.Cluster.Labels, "label", nil, "describe the node to placement by `NAME=VALUE`; may be repeated")
	flags.Var(choice(&logFormat, "text", "json"), "log-format", "how to log; the default is text, with fields under systemd")
	flags.BoolVarP(&verbose, "verbose", "v", false, "log debugging detail too")
	return cmd
}

func override[T ~string](setting *T, value T) {
	if value != "" {
		*setting = value
	}
}

// findConfig returns the file that was named, or else the system's if there is one.
func findConfig(named string) string {
	if _, err := os.Stat(systemConfig); named == "" && !errors.Is(err, fs.ErrNotExist) {
		return systemConfig
	}
	return named
}

// loadConfig returns the settings of this machine's node, before flags.
func loadConfig(named string) (config node.Config, err error) {
	file := findConfig(named)
	if config = node.DefaultConfig(); file != "" {
		config, err = node.LoadConfig(file)
	}
	override(&config.DataDir, os.Getenv("KILN_DATA_DIR"))
	return config, err
}

// localDataDirs returns the folders in which to look for this machine's node.
func localDataDirs() []string {
	if dir := os.Getenv("KILN_DATA_DIR"); dir != "" {
		return []string{dir}
	}
	var dirs []string
	if config, err := loadConfig(""); err == nil {
		dirs = append(dirs, config.DataDir)
	}
	for _, dir := range []string{node.DefaultConfig().DataDir, systemDataDir} {
		if !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}
