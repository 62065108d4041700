package main

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
)

// complete offers what the node has for an argument, and else leaves it to the shell.
func complete(cmd *cobra.Command, args []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
	kind := placeholder(cmd, len(args), many)
	if (kind == "NAME" || kind == "NAME:TAG") && cmd.HasParent() && cmd.Name() != "create" {
		kind = strings.ToUpper(cmd.Parent().Name())
	}
	list := offerers[kind]
	switch {
	case kind == "":
		return nil, cobra.ShellCompDirectiveNoFileComp
	case list == nil:
		return nil, cobra.ShellCompDirectiveDefault
	}
	if c, err := connect(cmd); err == nil {
		ctx, cancel := context.WithTimeout(cmd.Context(), 3*time.Second)
		defer cancel()
		list(ctx, c, args, typed, func(name, about string) {
			if strings.HasPrefix(name, typed) && !slices.Contains(args, name) {
				offers = append(offers, cobra.CompletionWithDesc(display.Line(name), display.Line(about)))
			}
		})
	}
	return offers, cobra.ShellCompDirectiveNoFileComp
}

type offerFunc = func(name, about string)

// offerers ignore errors: a completion has nowhere to show them.
var offerers = map[string]func(ctx context.Context, c *api.Client, args []string, typed string, offer offerFunc){
	"ID": func(ctx context.Context, c *api.Client, _ []string, typed string, offer offerFunc) {
		if list, err := c.ListSandboxes(ctx, api.ListOptions{IDPrefix: typed}); err == nil {
			for _, s := range list.Sandboxes {
				offer(s.ID, s.Template+", "+string(s.State))
			}
		}
	},
	"CHECKPOINT": func(ctx context.Context, c *api.Client, args []string, _ string, offer offerFunc) {
		_ = expand(ctx, c, &args[0])
		checkpoints, _ := c.ListCheckpoints(ctx, args[0])
		for _, k := range checkpoints {
			offer(cmp.Or(k.Name, k.ID), display.When(k.CreatedAt))
		}
	},
	"TEMPLATE": func(ctx context.Context, c *api.Client, _ []string, _ string, offer offerFunc) {
		templates, _ := c.ListTemplates(ctx)
		for _, t := range templates {
			for _, tag := range t.Tags {
				offer(strings.TrimSuffix(t.Name+":"+tag, ":"+api.DefaultTag), t.Image)
			}
		}
	},
	"WEBHOOK_ID": func(ctx context.Context, c *api.Client, _ []string, _ string, offer offerFunc) {
		webhooks, _ := c.ListWebhooks(ctx)
		for _, w := range webhooks {
			offer(w.ID, cmp.Or(w.Name, w.URL))
		}
	},
	"NODE": func(ctx context.Context, c *api.Client, _ []string, _ string, offer offerFunc) {
		if fleet, err := c.Cluster(ctx); err == nil {
			for _, n := range fleet.Nodes {
				offer(n.ID, string(n.State))
			}
		}
	},
	"TENANT": func(ctx context.Context, c *api.Client, _ []string, _ string, offer offerFunc) {
		tenants, _ := c.ListTenants(ctx)
		for _, t := range tenants {
			offer(t.Name, "")
		}
	},
	"SECRET": func(ctx context.Context, c *api.Client, _ []string, _ string, offer offerFunc) {
		secrets, _ := c.ListSecrets(ctx)
		for _, s := range secrets {
			offer(s.Name, strings.Join(s.Hosts, ", "))
		}
	},
	"KEY_ID": func(ctx context.Context, c *api.Client, _ []string, _ string, offer offerFunc) {
		keys, _ := c.ListKeys(ctx)
		for _, k := range keys {
			offer(k.ID, k.Name)
		}
	},
}
