package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/textfile"
)

func addSecretFlag(flags *pflag.FlagSet, to *[]api.SecretBinding) {
	flags.Var(secretFlag(to), "secret", "let it use a secret, whose placeholder is in a variable of the same name or in VARIABLE")
}

// secretFlag collects bindings, one to a flag.
func secretFlag(to *[]api.SecretBinding) parsedFlag {
	return parsedFlag{"[VARIABLE=]NAME", func(text string) error {
		binding := api.SecretBinding{Secret: text}
		if variable, name, ok := strings.Cut(text, "="); ok {
			binding = api.SecretBinding{Secret: name, Env: variable}
		}
		if binding.Secret == "" {
			return errors.New("write a secret's name, or VARIABLE=NAME")
		}
		*to = append(*to, binding)
		return nil
	}}
}

// rulesFlag collects rules, one to a flag. An empty one makes a list with none.
func rulesFlag(to *[]string) parsedFlag {
	return parsedFlag{"RULE", func(text string) error {
		if *to = append([]string{}, *to...); text != "" {
			*to = append(*to, text)
		}
		return nil
	}}
}

func newSecret() *cobra.Command {
	return newGroup("secret", "Manage credentials that sandboxes use and never see",
		newSecretSet(), newSecretLs(), newSecretInspect(), newSecretRm())
}

func newSecretSet() *cobra.Command {
	var (
		request api.SecretRequest
		vault   api.VaultRef
		file    string
	)
	cmd := &cobra.Command{
		Use:   "set NAME [--host HOST]... [--file FILE | --vault PATH]",
		Short: "Make a secret, or give it a new value",
		Long: `Make a secret, or give it a new value, in running sandboxes too. The value comes
from standard input, a file or Vault. A secret keeps its hosts, headers, rules and
labels unless new ones are given.`,
		Example: `  gh auth token | kiln secret set GITHUB_TOKEN --host github.com --host api.github.com
  kiln secret set GITLAB_TOKEN --host gitlab.com --header Private-Token --vault ci/gitlab
  kiln secret set READER --host api.github.com --allow 'GET /repos/acme/app/**' <token`,
		Args: func(cmd *cobra.Command, args []string) error {
			// What was given is not repeated: it is likely to be the value.
			if len(args) > 1 || len(args) == 1 && strings.Contains(args[0], "=") {
				return usagef("a value is never an argument, which other users could see; pipe it in, or use --file")
			}
			return arity(1, 1)(cmd, args)
		},
		PreRunE: func(*cobra.Command, []string) error {
			if file != "" && vault.Path != "" {
				return usagef("give --file or --vault, not both")
			}
			if vault.Path != "" {
				request.Vault = &vault
			} else if vault.Field != "" {
				return usagef("--field goes with --vault")
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) (err error) {
			if request.Hosts == nil {
				if _, err := c.GetSecret(cmd.Context(), args[0]); api.CodeOf(err) == api.CodeSecretNotFound {
					return usagef("a new secret needs --host, for each host that may get its value")
				}
			}
			if request.Vault == nil {
				if request.Value, err = readSecret(cmd, file); err != nil {
					return err
				}
			}
			secret, err := c.SetSecret(cmd.Context(), args[0], request)
			if err != nil {
				return err
			}
			return printResult(cmd, secret, secret.Name)
		}),
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&request.Hosts, "host", nil, "a `HOST` that gets the value, such as api.example.com or *.example.com")
	flags.StringSliceVar(&request.Headers, "header", nil, "a header `NAME` that gets the value (default Authorization and X-Api-Key)")
	flags.Var(rulesFlag(&request.Allow), "allow", "give the value only to such requests, as 'GET,POST HOST/a/**'; an empty one lifts them")
	flags.Var(rulesFlag(&request.Deny), "deny", "never give it to such requests")
	flags.StringVar(&file, "file", "", "read the value from `FILE`")
	flags.StringVar(&vault.Path, "vault", "", "leave the value in the node's Vault, at `PATH` below the tenant's folder")
	flags.StringVar(&vault.Field, "field", "", "the `FIELD` at that path (default \"value\")")
	flags.VarP(labelsFlag(&request.Labels), "label", "l", "label the secret")
	addJSONFlag(flags)
	return cmd
}

// readSecret reads a file or standard input, which on a terminal is one hidden line.
func readSecret(cmd *cobra.Command, file string) (string, error) {
	source := cmd.InOrStdin()
	if file != "" && file != "-" {
		f, err := os.Open(file)
		if err != nil {
			return "", err
		}
		defer f.Close()
		source = f
	}
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(source, 64<<10)) }
	if f, ok := source.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		if before, err := term.GetState(int(f.Fd())); err == nil {
			defer func() { _ = term.Restore(int(f.Fd()), before) }() // after an interrupt too
		}
		fmt.Fprint(cmd.ErrOrStderr(), "Value: ")
		defer fmt.Fprintln(cmd.ErrOrStderr())
		read = func() ([]byte, error) { return term.ReadPassword(int(f.Fd())) }
	}
	var value []byte
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case <-cmd.Context().Done():
		return "", cmd.Context().Err()
	case err := <-done:
		switch value = textfile.Decode(value); {
		case err != nil:
			return "", fmt.Errorf("read the value: %w", err)
		case len(value) == 0:
			return "", errors.New("the value is empty; pipe it in, or use --file")
		case !utf8.Valid(value):
			return "", errors.New("the value is not UTF-8 text; save it as that")
		}
		return string(value), nil
	}
}

func newSecretLs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List secrets, without their values",
		Example: "  kiln secret ls",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			secrets, err := c.ListSecrets(cmd.Context())
			if err != nil {
				return err
			}
			return printList(cmd, secrets, []string{"NAME", "SOURCE", "VERSION", "HOSTS", "HEADERS"}, func(s api.Secret) []string {
				return []string{s.Name, s.Source, strconv.Itoa(s.Version), strings.Join(s.Hosts, ","), strings.Join(s.Headers, ",")}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func newSecretInspect() *cobra.Command {
	return inspecting((*api.Client).GetSecret, &cobra.Command{
		Use:     "inspect NAME...",
		Short:   "Describe secrets in JSON",
		Example: "  kiln secret inspect GITHUB_TOKEN | jq .hosts",
	})
}

func newSecretRm() *cobra.Command {
	return &cobra.Command{
		Use:     "rm NAME...",
		Short:   "Revoke secrets, in running sandboxes too",
		Example: "  kiln secret rm GITHUB_TOKEN",
		Args:    arity(1, many),
		RunE:    callEach((*api.Client).DeleteSecret),
	}
}
