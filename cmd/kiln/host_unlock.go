package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/recovery"
	"github.com/kilnvm/kiln/internal/textfile"
)

func newHostNewRecoveryKey() *cobra.Command {
	return &cobra.Command{
		Use:   "new-recovery-key",
		Short: "Make the key that unlocks encrypted disks when their TPM does not",
		Long: `Print a new secret key, and on standard error the line of config that has hosts seal
their disks' recovery keys to it. No host ever gets the secret key. Keep it away from them.`,
		Example: "  (umask 077; kiln host new-recovery-key >recovery.key 2>>rack1.toml)",
		Args:    arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			identity, recipient, err := recovery.NewKey()
			if err != nil {
				return err
			}
			fmt.Fprintf(cmd.ErrOrStderr(), "recovery_recipients = [%q]\n", recipient)
			return printLine(cmd, identity)
		},
	}
}

func newHostUnlock() *cobra.Command {
	return &cobra.Command{
		Use:   "unlock KEYFILE",
		Short: "Unlock an appliance's data disk, and seal it again",
		Long: `Fetch the disk's sealed recovery key, open it with the secret key in KEYFILE, and send it
back. The host seals the disk in its TPM again, makes a new recovery key, and goes on booting.

A locked host has another fingerprint, unless its config has a certificate. Take it from
the console, for KILN_FINGERPRINT.`,
		Example: "  KILN_FINGERPRINT=… kiln host unlock recovery.key",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			identity, err := textfile.Read(args[0])
			if err != nil {
				return err
			}
			if !strings.HasPrefix(strings.TrimSpace(os.Getenv("KILN_URL")), "https:") {
				return errors.New("a locked host serves only HTTPS; set KILN_URL to its address, with https://")
			}
			lock, err := c.HostLock(cmd.Context())
			if api.CodeOf(err) == api.CodeNotFound {
				return errors.New("the host is not locked")
			} else if err != nil {
				return err
			}
			key, err := recovery.Open(lock.SealedKey, identity)
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			result, err := c.UnlockHost(cmd.Context(), api.UnlockRequest{Key: key})
			if err != nil {
				return err
			}
			for _, warning := range result.Warnings {
				progress(cmd)("Warning: " + warning)
			}
			return printLine(cmd, "unlocked")
		}),
	}
}
