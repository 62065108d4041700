package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/sshd"
)

// sshSuffix makes a sandbox's id a host that ssh-config's settings are for.
const sshSuffix = ".kiln"

// sshSettings are lines of OpenSSH's configuration.
func sshSettings(ctx context.Context) ([]string, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	_, knownHosts, err := sshd.HostKey(ctx)
	forShell := strings.NewReplacer("'", `'\''`, "%", "%%")
	forSSH := strings.NewReplacer(`"`, `\"`, `\`, `\\`, "%", "%%")
	return []string{
		"ProxyCommand '" + forShell.Replace(self) + "' ssh-proxy '%n'",
		"HostKeyAlias " + sshd.HostAlias,
		`UserKnownHostsFile "` + forSSH.Replace(knownHosts) + `"`,
		"User " + sshd.DefaultUser,
	}, err
}

func newSSH() *cobra.Command {
	return &cobra.Command{
		Use:   "ssh ID [CMD...]",
		Short: "Run OpenSSH's ssh against a sandbox",
		Long: `Run ssh, with any of its options, against a sandbox, which needs no sshd. A paused one
is resumed. USER@ID is another user than the sandbox's default.`,
		Example: `  kiln ssh $id
  kiln ssh -L 8080:localhost:80 root@$id
  rsync -a -e 'kiln ssh' ./project $id:
  GIT_SSH_COMMAND='kiln ssh' git clone $id:project`,
		DisableFlagParsing: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usagef("name a sandbox")
			} else if args[0] == "--help" || args[0] == "-h" {
				return cmd.Help()
			}
			program, err := exec.LookPath("ssh")
			if err != nil {
				return errors.New("this needs OpenSSH's client; install openssh-client, or use `kiln shell`")
			}
			settings, err := sshSettings(cmd.Context())
			if err != nil {
				return err
			}
			// ssh takes the first value that it is given, so the default user must not come before theirs.
			argv := []string{"ssh"}
			for _, setting := range settings {
				if !strings.HasPrefix(setting, "User ") || !namesUser(args) {
					argv = append(argv, "-o", setting)
				}
			}
			return syscall.Exec(program, append(argv, args...), os.Environ())
		},
	}
}

// namesUser reports whether ssh's arguments do, before the command.
func namesUser(args []string) bool {
	const takeValue = "BbcDEeFIiJLlmOoPpQRSWw"
	for i := 0; i < len(args); i++ {
		if !strings.HasPrefix(args[i], "-") {
			return strings.Contains(args[i], "@")
		}
		at := strings.IndexAny(args[i], takeValue)
		if at < 0 {
			continue
		}
		option, value := args[i][at], args[i][at+1:]
		if value == "" && i+1 < len(args) {
			i++
			value = args[i]
		}
		if name, _, _ := strings.Cut(strings.ReplaceAll(value, "=", " "), " "); option == 'l' || option == 'o' && strings.EqualFold(name, "user") {
			return true
		}
	}
	return false
}

func newSSHConfig() *cobra.Command {
	return &cobra.Command{
		Use:   "ssh-config",
		Short: "Print settings by which ssh, scp, rsync and editors reach sandboxes",
		Long: `Print settings for OpenSSH, with which ID.kiln is a host. Whatever starts ssh must have the
variables by which kiln finds its node.`,
		Example: "  kiln ssh-config >>~/.ssh/config\n  scp notes.txt $id.kiln:\n  code --remote ssh-remote+$id.kiln /home/user",
		Args:    arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			settings, err := sshSettings(cmd.Context())
			if err == nil {
				_, err = fmt.Fprintf(cmd.OutOrStdout(), "\nHost *%s\n  %s\n", sshSuffix, strings.Join(settings, "\n  "))
			}
			return err
		},
	}
}

func newSSHProxy() *cobra.Command {
	return &cobra.Command{
		Use:     "ssh-proxy HOST",
		Short:   "Serve SSH for a sandbox on standard input and output",
		Long:    "Serve SSH for a sandbox on standard input and output. This is the ProxyCommand that ssh-config prints.",
		Example: "  ssh -o 'ProxyCommand kiln ssh-proxy %n' default@$id",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			ctx, id := cmd.Context(), strings.TrimSuffix(args[0], sshSuffix)
			key, _, err := sshd.HostKey(ctx)
			if err == nil {
				err = expand(ctx, c, &id)
			}
			if err == nil {
				err = sshd.Wake(ctx, c, id)
			}
			if err != nil {
				return err
			}
			near, far := net.Pipe()
			go func() {
				_, _ = io.Copy(far, cmd.InOrStdin())
				_ = far.Close()
			}()
			go func() { _, _ = io.Copy(cmd.OutOrStdout(), far) }()
			return sshd.Serve(ctx, near, key, c, id)
		}),
	}
}
