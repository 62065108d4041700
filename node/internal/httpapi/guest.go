package httpapi

import (
	"cmp"
	"context"
	"errors"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/node/internal/sandbox"
)

// A guestCall is one request's dealings with a guest. Close ends it.
type guestCall struct {
	*sandbox.Session
	ctx    context.Context
	cancel func()
	// missing is what the guest's "not found" means for this call.
	missing api.Code
}

func (s *Server) callGuest(ctx context.Context, id string, missing api.Code) (*guestCall, error) {
	session, err := s.Sandboxes.Use(ctx, tenant(ctx), id)
	if err != nil {
		return nil, err
	}
	return s.newCall(ctx, session, missing), nil
}

func (s *Server) newCall(ctx context.Context, session *sandbox.Session, missing api.Code) *guestCall {
	call := &guestCall{Session: session, missing: missing}
	call.ctx, call.cancel = s.untilStopping(ctx)
	return call
}

func (c *guestCall) Close() {
	c.cancel()
	c.Session.Close()
}

// inGuest makes the handler of a route whose call to the guest is over when do returns.
func inGuest[I interface{ sandboxID() string }, O any](s *Server, missing api.Code, do func(*guestCall, I) (*O, error)) func(context.Context, I) (*O, error) {
	return func(ctx context.Context, in I) (*O, error) {
		call, err := s.callGuest(ctx, in.sandboxID(), missing)
		if err != nil {
			return nil, err
		}
		defer call.Close()
		output, err := do(call, in)
		return output, call.explain(err)
	}
}

// explain turns the failure of a call into the API's terms. A guest may lie, so it
// chooses only among codes that are about itself, and its words are cut short.
func (c *guestCall) explain(err error) error {
	if err == nil || api.CodeOf(err) != "" {
		return err
	}
	if c.ctx.Err() != nil {
		return c.ctx.Err()
	}
	refusal, ok := errors.AsType[*connect.Error](err)
	if !ok || !connect.IsWireError(err) {
		if ended := c.Ended(c.ctx); ended != nil {
			return ended
		}
		return api.Errorf(api.CodeGuestError, "the guest did not answer properly: %.1000v", err)
	}
	code := api.CodeGuestError
	switch refusal.Code() {
	case connect.CodeNotFound:
		code = c.missing
	case connect.CodeInvalidArgument, connect.CodeFailedPrecondition, connect.CodeOutOfRange, connect.CodePermissionDenied,
		connect.CodeUnauthenticated: // the last is an unknown user
		code = api.CodeInvalidRequest
	case connect.CodeAlreadyExists:
		code = api.CodeIdempotencyMismatch
	case connect.CodeResourceExhausted:
		code = api.CodeSandboxExhausted
	}
	for _, detail := range refusal.Details() {
		value, _ := detail.Value()
		if failure, ok := value.(*guestv1.StartFailure); ok && startFailures[failure.Reason] != "" {
			code = startFailures[failure.Reason]
		}
	}
	return api.Errorf(code, "%.1000s", cmp.Or(refusal.Message(), "the guest refused, and gave no reason"))
}

var startFailures = map[guestv1.StartFailure_Reason]api.Code{
	guestv1.StartFailure_REASON_PROGRAM_NOT_FOUND:      api.CodeProgramNotFound,
	guestv1.StartFailure_REASON_PROGRAM_NOT_EXECUTABLE: api.CodeProgramNotExecutable,
	guestv1.StartFailure_REASON_UNKNOWN_USER:           api.CodeInvalidRequest,
	guestv1.StartFailure_REASON_BAD_WORKDIR:            api.CodeInvalidRequest,
	guestv1.StartFailure_REASON_EXHAUSTED:              api.CodeSandboxExhausted,
}
