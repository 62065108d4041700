package node

import (
	"context"

	"github.com/kilnvm/kiln/node/internal/webhook"
)

func (p *parts) openWebhooks(context.Context) (err error) {
	p.webhooks, err = webhook.Open(webhook.Config{
		DB: p.db, Tenants: p.tenants, Egress: p.egress, Roots: p.secrets.Roots(), Dir: p.path("webhooks"), Log: p.log, HoldNewFormats: p.holdNewFormats,
	})
	if err == nil {
		p.undo.Push(p.webhooks.Close)
		p.runJobs(p.webhooks.Run)
	}
	return err
}
