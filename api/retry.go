package api

import (
	"errors"
	"net/http"
)

// Retry says whether a request that has failed is worth sending again as it is.
type Retry string

// The kinds of advice.
const (
	RetryHere      Retry = "here"      // the cause passes: wait, and send it to the same node
	RetryElsewhere Retry = "elsewhere" // the cause is one node's: another may do it at once
	RetryNever     Retry = "never"     // the request, or what it is about, must change first
)

func retryFor(code Code, status int) Retry {
	switch code {
	case CodeNoCapacity, CodeMemoryPressure, CodeDiskPressure, CodeHostBusy, CodeHostLocked, CodeNodeCordoned, CodePlatformMismatch, CodeSandboxElsewhere:
		return RetryElsewhere
	case CodeRateLimited, CodeInterrupted, CodePortClosed, CodeRegistryError:
		return RetryHere
	}
	switch status {
	case http.StatusServiceUnavailable:
		return RetryHere
	case http.StatusInternalServerError:
		return RetryElsewhere
	default:
		return RetryNever
	}
}

// RetryOf returns the advice for an error from a Client. A node that could not be
// reached gives RetryElsewhere. It may have seen the request, so repeat a create only
// with its idempotency key.
func RetryOf(err error) Retry {
	if _, ok := errors.AsType[*linkError](err); ok {
		return RetryElsewhere
	}
	switch problem, ok := errors.AsType[*Error](err); {
	case !ok:
		return RetryNever
	case problem.Retry != "":
		return problem.Retry
	case problem.Code == "" && problem.Status >= http.StatusInternalServerError: // a proxy, with no node behind it
		return RetryElsewhere
	default:
		return retryFor(problem.Code, problem.Status)
	}
}
