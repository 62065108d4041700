package main

import (
	"encoding/json"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
)

func printJSON(cmd *cobra.Command, value any) error {
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// printResult prints value if asJSON, and else the word that names it.
func printResult(cmd *cobra.Command, asJSON bool, value any, name string) error {
	if asJSON {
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
func printStream[T any](cmd *cobra.Command, asJSON bool, stream iter.Seq2[T, error], words func(T) []string) error {
	for value, err := range stream {
		if err == nil && asJSON {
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

// listFlags choose the form of a listing.
type listFlags struct{ json, quiet bool }

func (l *listFlags) add(flags *pflag.FlagSet) {
	addJSONFlag(flags, &l.json)
	flags.BoolVarP(&l.quiet, "quiet", "q", false, "print only the first column")
}

func printList[T any](cmd *cobra.Command, form listFlags, items []T, header []string, row func(T) []string) error {
	if form.json {
		return printJSON(cmd, append([]T{}, items...)) // never null
	}
	var rows [][]string
	if !form.quiet {
		rows = append(rows, header)
	}
	for _, item := range items {
		cells := row(item)
		if form.quiet {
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
