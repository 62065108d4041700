package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testenv"
)

func verbs(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, below := range cmd.Commands() {
		all = append(all, verbs(below)...)
	}
	return all
}

func TestEveryVerbHasAnExample(t *testing.T) {
	for _, cmd := range verbs(newRoot()) {
		if !strings.Contains(cmd.Example, cmd.CommandPath()) {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
	}
}

func TestGeneratedReference(t *testing.T) {
	var index, sections strings.Builder
	group := ""
	for _, cmd := range verbs(newRoot())[1:] {
		if !cmd.IsAvailableCommand() || cmd.Parent().Hidden {
			continue
		}
		if cmd.GroupID != "" && cmd.GroupID != group {
			group = cmd.GroupID
			fmt.Fprintf(&index, "\n| %s | |\n|---|---|\n", group)
		}
		if cmd.GroupID != "" {
			fmt.Fprintf(&index, "| [`%s`](#%s) | %s |\n", cmd.CommandPath(), strings.ReplaceAll(cmd.CommandPath(), " ", "-"), cmd.Short)
		}
		fmt.Fprintf(&sections, "\n## %s\n\n%s.\n", cmd.CommandPath(), cmd.Short)
		if cmd.HasSubCommands() && !cmd.HasFlags() {
			continue
		}
		parts := []string{strings.TrimSuffix(cmd.UseLine(), " [flags]"), cmd.Long, strings.TrimRight(cmd.Flags().FlagUsagesWrapped(110), "\n"), "Examples:\n" + cmd.Example}
		fmt.Fprintf(&sections, "\n```\n%s\n```\n", strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "\n\n"))
	}
	const head = "# Commands\n\n`make references` writes this page from the help texts. [cli.md](../cli.md) has what all commands share.\n"
	page := strings.ReplaceAll(head+index.String()+sections.String(), node.DefaultConfig().DataDir, systemDataDir)
	testenv.Generated(t, "../../docs/reference/cli.md", page)
}
