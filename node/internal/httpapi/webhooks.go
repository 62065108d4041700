package httpapi

import (
	"context"
	"net/http"

	"github.com/kilnvm/kiln/api"
)

// InWebhook is the parameter of the routes of one webhook.
type InWebhook struct {
	ID string `path:"webhook" doc:"Its id."`
}

// None of these is for a read-only key, since a URL may be a credential.
func (s *Server) webhookRoutes() {
	const all, one = "/v1/webhooks", "/v1/webhooks/{webhook}"
	register(s, route{pattern: "POST " + all, id: "create-webhook", scope: api.ScopeTenant, summary: "Have events posted to a URL", status: http.StatusCreated},
		func(ctx context.Context, in *body[api.CreateWebhookRequest]) (*body[api.Webhook], error) {
			return answer(s.Webhooks.Create(ctx, tenant(ctx), in.Body))
		})
	register(s, route{pattern: "GET " + all, id: "list-webhooks", scope: api.ScopeTenant, summary: "List webhooks"},
		func(ctx context.Context, _ *nothing) (*body[api.WebhookList], error) {
			return answer(api.WebhookList{Webhooks: s.Webhooks.List(tenant(ctx))}, nil)
		})
	register(s, route{pattern: "GET " + one, id: "get-webhook", scope: api.ScopeTenant, summary: "Describe a webhook"},
		func(ctx context.Context, in *InWebhook) (*body[api.Webhook], error) {
			return answer(s.Webhooks.Get(tenant(ctx), in.ID))
		})
	register(s, route{pattern: "PATCH " + one, id: "update-webhook", scope: api.ScopeTenant, summary: "Change a webhook"},
		func(ctx context.Context, in *struct {
			InWebhook
			Body api.UpdateWebhookRequest
		}) (*body[api.Webhook], error) {
			return answer(s.Webhooks.Update(ctx, tenant(ctx), in.ID, in.Body))
		})
	register(s, route{pattern: "DELETE " + one, id: "delete-webhook", scope: api.ScopeTenant, summary: "Delete a webhook and its pending deliveries"},
		func(ctx context.Context, in *InWebhook) (*nothing, error) {
			return nil, s.Webhooks.Delete(tenant(ctx), in.ID)
		})
	register(s, route{pattern: "GET " + one + "/deliveries", id: "list-deliveries", scope: api.ScopeTenant, summary: "Read a webhook's history"},
		func(ctx context.Context, in *struct {
			InWebhook
			api.DeliveryOptions
		}) (*body[api.Deliveries], error) {
			return answer(s.Webhooks.History(ctx, tenant(ctx), in.ID, in.DeliveryOptions))
		})
}
