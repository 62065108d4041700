package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newCreate() *cobra.Command {
	var (
		request api.CreateRequest
		env     envFlags
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:   "create [TEMPLATE | --checkpoint ID:CHECKPOINT]",
		Short: "Create a sandbox and print its id",
		Long:  `Create a sandbox and print its id. The default template is "base".`,
		Example: `  id=$(kiln create base)
  kiln create base --label task=42 --idle 10m --auto-resume
  kiln create --checkpoint $id:latest`,
		Args: arity(0, 1),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if len(args) == 1 {
				if request.Template = args[0]; request.Template == "" {
					return usagef("the template's name is empty")
				}
				if request.Checkpoint != nil {
					return usagef("give a template or --checkpoint, not both")
				}
			}
			request.Env, err = env.read()
			return err
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			sandbox, err := c.CreateSandbox(cmd.Context(), request)
			if err != nil {
				return err
			}
			return printResult(cmd, asJSON, sandbox, sandbox.ID)
		}),
	}
	flags := cmd.Flags()
	flags.Var(checkpointFlag{&request.Checkpoint}, "checkpoint", "start from a sandbox's checkpoint")
	flags.VarP(labelsFlag{&request.Labels}, "label", "l", "label the sandbox")
	flags.BoolVar(&request.Boot, "boot", false, "boot the disk instead of restoring the memory")
	flags.StringVar(&request.IdempotencyKey, "idempotency-key", "", "a repeat with the same `KEY` returns the same sandbox")
	env.add(flags)
	addLifecycleFlags(flags, &request.Lifecycle)
	addAccessFlags(flags, &request.Access)
	addSecretFlag(flags, &request.Secrets)
	addJSONFlag(flags, &asJSON)
	return cmd
}
