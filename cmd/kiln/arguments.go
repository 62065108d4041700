package main

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

// placeholder returns the word of a verb's usage line that stands for the argument at an
// index, of count in all. So the usage line alone decides what is expanded and completed.
func placeholder(cmd *cobra.Command, index, count int) string {
	words := slices.DeleteFunc(strings.Fields(cmd.Use)[1:], func(word string) bool { return word == "[flags]" || word == "[--]" })
	if len(words) > max(count, 1) && words[0] == "[ID]" {
		words = words[1:]
	}
	if len(words) == 0 || index >= len(words) && !strings.Contains(words[len(words)-1], "...") {
		return ""
	}
	return strings.Trim(words[min(index, len(words)-1)], "[]().")
}

// expandIDs replaces the starts of sandboxes' ids, among the arguments and in --checkpoint.
func expandIDs(cmd *cobra.Command, c *api.Client, args []string) error {
	var ids []*string
	for i := range args {
		if placeholder(cmd, i, len(args)) == "ID" {
			ids = append(ids, &args[i])
		}
	}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if value, ok := flag.Value.(checkpointFlag); ok {
			ids = append(ids, &(*value.to).Sandbox)
		}
	})
	return expand(cmd.Context(), c, ids...)
}

var idStart = regexp.MustCompile(`^[a-z0-9]{1,25}$`)

// expand leaves alone what no id starts with, for the node to refuse.
func expand(ctx context.Context, c *api.Client, ids ...*string) error {
	for _, id := range ids {
		if !idStart.MatchString(*id) {
			continue
		}
		list, err := c.ListSandboxes(ctx, api.ListOptions{IDPrefix: *id, Limit: 2})
		switch {
		case err != nil:
			return err
		case len(list.Sandboxes) > 1:
			return fmt.Errorf("%q is the start of several ids, such as %s and %s; give more of it", *id, list.Sandboxes[0].ID, list.Sandboxes[1].ID)
		case len(list.Unanswered) > 0:
			return fmt.Errorf("%q might be the start of an id on node %s, which did not answer; give the whole id", *id, list.Unanswered[0])
		case len(list.Sandboxes) == 1:
			*id = list.Sandboxes[0].ID
		}
	}
	return nil
}
