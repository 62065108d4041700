package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/attach"
)

// runsCommand marks a verb whose exit status is a guest command's, so that its own
// failures need statuses that commands seldom use.
const runsCommand = "runs-command"

const statusHelp = `The exit status is the command's own, or 124 if it timed out, 125 if kiln failed,
126 if it could not be run, and 127 if it was not found.`

// commandFlags describe a command to run in a sandbox.
type commandFlags struct {
	request api.ExecRequest
	env     envFlags
	tty     bool
	service service
}

// add makes cmd a verb of the form VERB [flags] TARGET [flags] [--] [CMD...].
func (f *commandFlags) add(cmd *cobra.Command) {
	cmd.Annotations = map[string]string{runsCommand: "yes"}
	cmd.DisableFlagsInUseLine = true
	flags := cmd.Flags()
	f.env.add(flags)
	flags.StringVarP(&f.request.User, "user", "u", "", "run as `USER`: a name or a number, with an optional :GROUP")
	flags.StringVarP(&f.request.Workdir, "workdir", "w", "", "run in `DIR`")
	flags.Var(exactSecondsFlag(&f.request.TimeoutSeconds), "timeout", "kill the command, and all that it started, after this long")
}

// addStreams is for the verbs that take a command.
func (f *commandFlags) addStreams(cmd *cobra.Command) {
	cmd.Flags().SetInterspersed(false) // what follows the command is the command's
	cmd.Flags().BoolVarP(&f.request.Stdin, "interactive", "i", false, "pass on standard input")
	cmd.Flags().BoolVarP(&f.tty, "tty", "t", false, "run on a terminal")
}

// parse reads any flags after the target, and the command.
func (f *commandFlags) parse(cmd *cobra.Command, args []string) (err error) {
	flags := cmd.Flags()
	if err := flags.Parse(args[1:]); err != nil {
		return usageError{err}
	}
	if help, _ := flags.GetBool("help"); help {
		return cmp.Or(cmd.Help(), error(exitStatus(0)))
	}
	f.request.Command = flags.Args()
	if f.tty {
		f.request.Terminal = &api.TerminalSize{}
	}
	f.request.Env, err = f.env.read()
	return err
}

// run runs the command, or a shell if there is none, and returns its exit status.
func (f *commandFlags) run(cmd *cobra.Command, c *api.Client, id string) error {
	run := attach.Run
	request := f.request
	switch {
	case f.service != "" && len(request.Command) == 0:
		request = f.service.exec(attach.ForShell(request, streams(cmd)))
	case f.service != "":
		request = f.service.exec(request)
	case len(request.Command) == 0:
		run = attach.Shell
	}
	status, err := run(cmd.Context(), c, id, request, streams(cmd))
	if err == nil && status != 0 {
		return exitStatus(status)
	}
	return f.service.explain(err)
}

func streams(cmd *cobra.Command) attach.Streams {
	return attach.Streams{In: cmd.InOrStdin(), Out: cmd.OutOrStdout(), Err: cmd.ErrOrStderr()}
}

func newExec() *cobra.Command {
	var (
		f      commandFlags
		detach bool
	)
	cmd := &cobra.Command{
		Use:   "exec [flags] ID [--] CMD...",
		Short: "Run a command in a sandbox",
		Long: `Run a command in a sandbox. Its output goes on through a lost connection or a
restart of the node. Ctrl-C interrupts it.

` + statusHelp,
		Example: `  kiln exec $id -- python -c 'print(6 * 7)'
  kiln exec -it -u root $id top
  kiln exec --service db $id -- psql -c 'select 1'
  kiln exec -d $id -- python -m http.server`,
		Args: arity(2, many),
		PreRunE: func(cmd *cobra.Command, args []string) error {
			if err := f.parse(cmd, args); err != nil {
				return err
			}
			if len(f.request.Command) == 0 {
				return usagef("name a command to run, or use: kiln shell %s", args[0])
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if !detach {
				return f.run(cmd, c, args[0])
			}
			if f.service != "" {
				f.request = f.service.exec(f.request)
			}
			process, err := attach.Detach(cmd.Context(), c, args[0], f.request)
			if err != nil {
				return f.service.explain(err)
			}
			return printLine(cmd, process.ID)
		}),
	}
	f.add(cmd)
	f.addStreams(cmd)
	f.service.addFlag(cmd.Flags(), "run it in")
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "leave it running, and print its id for logs and kill")
	return cmd
}

func newShell() *cobra.Command {
	var f commandFlags
	cmd := &cobra.Command{
		Use:     "shell [flags] ID",
		Short:   "Open a shell in a sandbox",
		Long:    "Open bash, or else sh, in a sandbox. It gets a terminal if you have one.",
		Example: "  kiln shell $id\n  kiln shell -u root $id < setup.sh",
		Args:    arity(1, 1),
		PreRunE: f.parse,
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return f.run(cmd, c, args[0])
		}),
	}
	f.add(cmd)
	f.service.addFlag(cmd.Flags(), "open it in")
	return cmd
}
