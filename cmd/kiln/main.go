// Command kiln runs a node, and is the client of one. docs/cli.md is its manual.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/attach"
	"github.com/kilnvm/kiln/cmd/kiln/internal/endpoint"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/node"
)

func main() {
	os.Exit(execute(untilSignal(), newRoot()))
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "kiln",
		Short: "Run microVM sandboxes on your own servers",
		Long: `Kiln runs microVM sandboxes on your own servers.

Commands reach the node at KILN_URL with KILN_API_KEY, trusting KILN_CA_FILE too, or
only the certificate that has KILN_FINGERPRINT.
Without those they use your last login, or else find this machine's node, in
KILN_DATA_DIR or its usual folder.
With KILN_TENANT, an operator acts as that tenant. With KILN_NODE, a command is for
that one node of a fleet.`,
		Example: `  kiln node &
  kiln template base
  kiln run base -- python -c 'print(6 * 7)'`,
		Version:       node.Version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("kiln {{.Version}}\n")
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return usageError{err} })
	cobra.EnableCommandSorting = false
	section := func(title string, verbs ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, verb := range verbs {
			verb.GroupID = title
			root.AddCommand(verb)
		}
	}
	section("Sandboxes", newRun(), withStatus(newCreate()), newLs(), newInspect(), newUpdate(), withStatus(newRm()), newEvents(), newWebhook())
	section("Inside a sandbox", newExec(), newShell(), newSSH(), newSSHConfig(), newSSHProxy(), withStatus(newCp()), newPs(), newKill(), newLogs())
	section("Snapshots", withStatus(newPause()), withStatus(newResume()), withStatus(newFork()), withStatus(newCheckpoint()), withStatus(newRollback()))
	section("Storage", newVolume())
	section("Network and secrets", newEgress(), newPortForward(), newURL(), newSecret(), newIdentity())
	section("Agents", newEnv(), newMCP())
	section("Tenants", newLogin(), newLogout(), newTenant(), newKey(), newUsage(), newAudit())
	section("Images", newTemplate(), newRootfs(), newKernel())
	section("The host", newNode(), newHost(), newCluster(), newStatus(), newPool(), withStatus(newBench()), newDoctor(), newVersion())
	for _, verb := range root.Commands() {
		addCommonBehavior(verb)
	}
	return root
}

// synonyms let a verb go by whichever name the user knows from elsewhere.
var synonyms = map[string][]string{
	"ls": {"list"}, "rm": {"remove", "delete"}, "remove": {"rm"}, "revoke": {"rm"}, "log": {"logs"}, "logs": {"log"},
}

// addCommonBehavior gives a verb, and those below it, what all verbs have.
func addCommonBehavior(cmd *cobra.Command) {
	cmd.Aliases, cmd.ValidArgsFunction = synonyms[cmd.Name()], complete
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if words := strings.Split(flag.Value.Type(), "|"); len(words) > 1 {
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
		}
	})
	for _, below := range cmd.Commands() {
		addCommonBehavior(below)
	}
}

// execute runs the verb that root's arguments name, and returns the exit status.
func execute(ctx context.Context, root *cobra.Command) int {
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if stop, ok := errors.AsType[attach.Interrupt](context.Cause(ctx)); ok && errors.Is(err, context.Canceled) {
		return 128 + int(stop.Signal)
	}
	report(cmd, err)
	_, misused := errors.AsType[usageError](err)
	if misused = misused || cmd == root; misused {
		fmt.Fprintf(cmd.ErrOrStderr(), "See '%s --help'.\n", cmd.CommandPath())
	}
	switch {
	case cmd.Annotations[runsCommand] != "":
		return attach.FailureStatus(err)
	case misused:
		return 2
	}
	return 1
}

// report prints an error, which may quote a guest.
func report(cmd *cobra.Command, err error) {
	fmt.Fprintln(cmd.ErrOrStderr(), "kiln:", display.Text(err.Error()))
	if problem, ok := errors.AsType[*api.Error](err); ok && problem.Code == api.CodeInternal && problem.RequestID != "" {
		fmt.Fprintf(cmd.ErrOrStderr(), "The node's log has more, under request=%s; `kiln doctor --bundle FILE` gathers it for a report.\n", display.Line(problem.RequestID))
	}
}

// exitStatus ends the program with nothing more to say.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// untilSignal returns a context that the first signal ends, with an
// attach.Interrupt as its cause. A second signal has its usual effect.
func untilSignal() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	go func() {
		received := <-signals
		signal.Stop(signals)
		cancel(attach.Interrupt{Signal: received.(syscall.Signal)})
	}()
	return ctx
}

func findNode() (endpoint.Endpoint, error) {
	return endpoint.Find(os.Getenv, localDataDirs(), node.Locate)
}

// awaitNode gives this machine's node a moment to appear, as it must after `kiln node &`.
func awaitNode(ctx context.Context) {
	for start := time.Now(); ctx.Err() == nil && time.Since(start) < 5*time.Second; time.Sleep(50 * time.Millisecond) {
		if _, err := findNode(); !errors.Is(err, endpoint.ErrNoNode) {
			return
		}
	}
}

func connect(cmd *cobra.Command) (*api.Client, error) {
	found, err := findNode()
	if err != nil {
		return nil, err
	}
	c, err := found.Client()
	if err != nil {
		return nil, err
	}
	return c.AsTenant(actingAs(cmd)).OnNode(os.Getenv("KILN_NODE")), nil
}

// withClient adapts a verb that talks to a node.
func withClient(verb func(cmd *cobra.Command, c *api.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		awaitNode(cmd.Context())
		c, err := connect(cmd)
		if err == nil {
			err = expandIDs(cmd, c, args)
		}
		if err != nil {
			return err
		}
		return verb(cmd, c, args)
	}
}

// newGroup makes a verb that only holds others.
func newGroup(name, short string, verbs ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use:     name,
		Short:   short,
		Example: verbs[0].Example,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return cmd.Help()
			}
			if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
				return usagef("%s has no command %q; the nearest is %q", cmd.CommandPath(), args[0], near[0])
			}
			return usagef("%s has no command %q", cmd.CommandPath(), args[0])
		},
		SuggestionsMinimumDistance: 2,
	}
	cmd.AddCommand(verbs...)
	return cmd
}
