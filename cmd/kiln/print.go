package main

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
)

func printJSON(cmd *cobra.Command, value any) error {
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// isOn reports whether the verb has a switch of that name, such as json, and it is on.
func isOn(cmd *cobra.Command, name string) bool {
	on, _ := cmd.Flags().GetBool(name)
	return on
}

// printResult prints value with --json, and else the word that names it.
func printResult(cmd *cobra.Command, value any, name string) error {
	if isOn(cmd, "json") {
		return printJSON(cmd, value)
	}
	return printLine(cmd, name)
}

func printLine(cmd *cobra.Command, line string) error {
	_, err := fmt.Fprintln(cmd.OutOrStdout(), display.Line(line))
	return err
}

// progress returns a function that prints a line to standard error.
func progress(cmd *cobra.Command) func(string) {
	return func(line string) { fmt.Fprintln(cmd.ErrOrStderr(), display.Text(line)) }
}

// showStatus tells a user at a terminal that the verb is at work, until stop is called.
func showStatus(cmd *cobra.Command) (stop func()) {
	out, errOut := cmd.OutOrStdout(), cmd.ErrOrStderr()
	if !display.IsTerminal(errOut) || os.Getenv("TERM") == "dumb" {
		return func() {}
	}
	status := display.ShowStatus(errOut, cmd.CommandPath())
	if cmd.SetErr(status.Above(errOut)); display.IsTerminal(out) {
		cmd.SetOut(status.Above(out))
	}
	return func() {
		status.Stop()
		cmd.SetOut(out)
		cmd.SetErr(errOut)
	}
}

// withStatus has a verb show its status for as long as it runs.
func withStatus(cmd *cobra.Command) *cobra.Command {
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		defer showStatus(cmd)()
		return run(cmd, args)
	}
	return cmd
}

// printStream prints each value as a line of JSON, or else as those of its words that are not empty.
func printStream[T any](cmd *cobra.Command, stream iter.Seq2[T, error], words func(T) []string) error {
	for value, err := range stream {
		if err == nil && isOn(cmd, "json") {
			err = json.NewEncoder(cmd.OutOrStdout()).Encode(value)
		} else if err == nil {
			err = printLine(cmd, strings.Join(slices.DeleteFunc(words(value), func(word string) bool { return word == "" }), "  "))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// omitted is the word for the lines that a log left out.
func omitted(count int64) string {
	if count == 0 {
		return ""
	}
	return fmt.Sprintf("(after %d not logged)", count)
}

func addListFlags(flags *pflag.FlagSet) {
	addJSONFlag(flags)
	flags.BoolP("quiet", "q", false, "print only the first column")
}

// printList prints only the first column with --quiet, or if there is no header.
func printList[T any](cmd *cobra.Command, items []T, header []string, row func(T) []string) error {
	if isOn(cmd, "json") {
		return printJSON(cmd, append([]T{}, items...)) // never null
	}
	var rows [][]string
	quiet := header == nil || isOn(cmd, "quiet")
	if !quiet {
		rows = append(rows, header)
	}
	for _, item := range items {
		cells := row(item)
		if quiet {
			cells = cells[:1]
		}
		rows = append(rows, cells)
	}
	return display.Table(cmd.OutOrStdout(), rows)
}

// forEach does act to every name, even after it has failed for one.
func forEach(cmd *cobra.Command, names []string, act func(name string) error) error {
	var result error
	for _, name := range names {
		if err := act(name); err != nil {
			if cmd.Context().Err() != nil {
				return err
			}
			report(cmd, err)
			result = exitStatus(1)
		}
	}
	return result
}

// callEach is a verb that makes one call for each of its arguments.
func callEach(call func(*api.Client, context.Context, string) error) func(*cobra.Command, []string) error {
	return withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
		return forEach(cmd, args, func(name string) error { return call(c, cmd.Context(), name) })
	})
}

// inspecting completes a verb that prints, in JSON, what get returns for each argument.
func inspecting[T any](get func(*api.Client, context.Context, string) (T, error), cmd *cobra.Command) *cobra.Command {
	cmd.Args = arity(1, many)
	cmd.RunE = withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
		return forEach(cmd, args, func(name string) error {
			value, err := get(c, cmd.Context(), name)
			if err != nil {
				return err
			}
			return printJSON(cmd, value)
		})
	})
	cmd.Flags().Bool("json", false, "print JSON, as without this flag")
	return cmd
}
