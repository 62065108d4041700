package admission

import (
	"context"
	"time"
)

// A Wait says how a request waits for room. Like a deadline, it travels in the request's
// context. The zero value does not wait.
type Wait struct {
	Until time.Time
	// Confirm, if set, is called once the room has been taken. Its error ends the request.
	Confirm func() error
}

// For returns a wait that begins now.
func For(patience time.Duration) Wait { return Wait{Until: time.Now().Add(patience)} }

// Left is the patience that remains. It is zero only for a request that does not wait, since
// one that is out of time ends with another error.
func (w Wait) Left() time.Duration {
	if w.Until.IsZero() {
		return 0
	}
	return max(time.Until(w.Until), 1)
}

type waitKey struct{}

// WithWait replaces the wait of a context.
func WithWait(ctx context.Context, w Wait) context.Context {
	return context.WithValue(ctx, waitKey{}, w)
}

// WaitOf returns the wait of a context.
func WaitOf(ctx context.Context) Wait {
	w, _ := ctx.Value(waitKey{}).(Wait)
	return w
}
