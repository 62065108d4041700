package e2b

import (
	"net/http"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/problem"
)

// limitWords are those on which Harbor tries again.
const limitWords = "the maximum number of concurrent "

// asLimit words a refusal that a longer wait might have mended as E2B does its limits, unless
// that has been done. It returns any other error as it is.
func asLimit(p *api.Error, what string) *api.Error {
	if !admission.LacksRoom(p) || p.RetryAfterSeconds == 0 {
		return p
	}
	limit := *p
	if !strings.HasPrefix(p.Detail, limitWords) {
		limit.Detail = limitWords + what + " has been reached, and " + p.Detail
	}
	// The SDKs must not try again: they would do so within the same 60 s, and end with a
	// timeout in place of this answer.
	limit.Status, limit.Retry = http.StatusTooManyRequests, api.RetryNever
	return &limit
}

// buildLimit is asLimit for a call of a build's, which has not waited.
func buildLimit(err error) error {
	p := problem.From(err, api.CodeInternal)
	if admission.LacksRoom(p) {
		p.RetryAfterSeconds = 5
	}
	return asLimit(p, "builds")
}
