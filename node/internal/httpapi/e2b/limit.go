package e2b

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
)

// asLimit turns a refusal for lack of room into the one that E2B's clients retry on.
func asLimit(p *api.Error, what string) *api.Error {
	if !admission.LacksRoom(p) {
		return p
	}
	limit := api.Errorf(api.CodeQuotaExceeded, "you have reached the maximum number of concurrent %s: %s", what, p.Detail)
	limit.Retry, limit.RetryAfterSeconds = api.RetryHere, 5
	return limit
}
