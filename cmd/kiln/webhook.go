package main

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newWebhook() *cobra.Command {
	return newGroup("webhook", "Have events posted to a URL", newWebhookCreate(), newWebhookLs(), newWebhookUpdate(), newWebhookDeliveries(), newWebhookRm())
}

const (
	eventUsage      = "only events of this `TYPE`, such as sandbox.deleted"
	secretFileUsage = "sign with the secret in `FILE`, or with - on standard input"
)

// readWebhookSecret returns "" if there is no file.
func readWebhookSecret(cmd *cobra.Command, file string) (string, error) {
	if file == "" {
		return "", nil
	}
	secret, err := readSecret(cmd, file)
	return strings.TrimSpace(secret), err
}

func newWebhookCreate() *cobra.Command {
	var (
		request api.CreateWebhookRequest
		file    string
	)
	cmd := &cobra.Command{
		Use:     "create URL",
		Short:   "Make a webhook, and print its id and then, this once, its secret",
		Example: "  kiln webhook create https://billing.example.com/kiln --event sandbox.paused --event sandbox.deleted",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) (err error) {
			request.URL = args[0]
			if request.Secret, err = readWebhookSecret(cmd, file); err != nil {
				return err
			}
			w, err := c.CreateWebhook(cmd.Context(), request)
			if err != nil {
				return err
			}
			return printResult(cmd, w, strings.TrimSpace(w.ID+" "+w.Secret))
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&request.Name, "name", "", "a `NOTE` of what it is for")
	flags.StringSliceVar(&request.Events, "event", nil, eventUsage)
	flags.Var(choice(&request.Format, api.WebhookFormatKiln, api.WebhookFormatE2B), "format", "of the body; the default is kiln")
	flags.StringVar(&file, "secret-file", "", secretFileUsage)
	addJSONFlag(flags)
	return cmd
}

func newWebhookLs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List webhooks, oldest first",
		Example: "  kiln webhook ls",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			webhooks, err := c.ListWebhooks(cmd.Context())
			if err != nil {
				return err
			}
			return printList(cmd, webhooks, []string{"ID", "NAME", "ENABLED", "FORMAT", "EVENTS", "URL"}, func(w api.Webhook) []string {
				return []string{w.ID, w.Name, fmt.Sprint(!w.Disabled), w.Format, cmp.Or(strings.Join(w.Events, ","), "all"), w.URL}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func newWebhookUpdate() *cobra.Command {
	var (
		name, url, file string
		events          []string
		disabled        bool
	)
	cmd := &cobra.Command{
		Use:     "update WEBHOOK_ID",
		Short:   "Change a webhook, also for the deliveries that are pending",
		Example: "  kiln webhook update $hook --url https://new.example.com/kiln\n  kiln webhook update $hook --disabled=false",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			secret, err := readWebhookSecret(cmd, file)
			if err != nil {
				return err
			}
			flags := cmd.Flags()
			_, err = c.UpdateWebhook(cmd.Context(), args[0], api.UpdateWebhookRequest{
				Name: ifGiven(flags, "name", name), URL: ifGiven(flags, "url", url), Events: events,
				Disabled: ifGiven(flags, "disabled", disabled), Secret: ifGiven(flags, "secret-file", secret),
			})
			return err
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&name, "name", "", "a `NOTE` of what it is for")
	flags.StringVar(&url, "url", "", "post to `URL`")
	flags.StringSliceVar(&events, "event", nil, eventUsage+"; an empty one means all")
	flags.BoolVar(&disabled, "disabled", false, "take no new events, and hold the pending ones")
	flags.StringVar(&file, "secret-file", "", secretFileUsage)
	return cmd
}

func newWebhookDeliveries() *cobra.Command {
	var options api.DeliveryOptions
	cmd := &cobra.Command{
		Use:     "deliveries WEBHOOK_ID",
		Short:   "List the attempts to deliver, newest first",
		Example: "  kiln webhook deliveries $hook --outcome failed --since 1h",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			page, err := c.Deliveries(cmd.Context(), args[0], options)
			if err != nil {
				return err
			}
			if isOn(cmd, "json") {
				return printJSON(cmd, page)
			}
			defer progress(cmd)(fmt.Sprintf("Pending: %d; dropped: %d; nodes that did not answer: %d", page.Pending, page.Dropped, len(page.Unanswered)))
			return printList(cmd, page.Attempts, []string{"TIME", "EVENT", "TYPE", "SANDBOX", "OUTCOME"}, func(a api.WebhookAttempt) []string {
				outcome := cmp.Or(a.Error, "delivered")
				if a.GivenUp {
					outcome += " (given up)"
				}
				return []string{a.Time.Format(time.RFC3339), a.Event, a.Type, a.Sandbox, outcome}
			})
		}),
	}
	flags := cmd.Flags()
	flags.Var(choice(&options.Outcome, api.OutcomeSuccess, api.OutcomeFailed), "outcome", "only attempts with this outcome")
	flags.StringSliceVar(&options.Types, "event", nil, eventUsage)
	flags.IntVar(&options.Limit, "limit", 100, "at most `N`, up to 1000")
	addRangeFlags(flags, &options.Since, &options.Until)
	addJSONFlag(flags)
	return cmd
}

func newWebhookRm() *cobra.Command {
	return &cobra.Command{
		Use:     "rm WEBHOOK_ID...",
		Short:   "Delete webhooks, with their pending deliveries",
		Example: "  kiln webhook rm $hook",
		Args:    arity(1, many),
		RunE:    callEach((*api.Client).DeleteWebhook),
	}
}
