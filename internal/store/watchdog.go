package store

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

// slowest is the least rate, in bytes a second, that counts as progress.
const slowest = 64 << 10

var errStalled = errors.New("it has stalled or is too slow")

// A watchdog ends a call that stalls or only trickles. A fixed timeout would
// either cut off large objects on a slow link or be slow to notice a dead server.
type watchdog struct {
	start time.Time
	timer *time.Timer
	moved atomic.Int64
}

type watchdogKey struct{}

func watch(ctx context.Context) (watched context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	w := &watchdog{start: time.Now(), timer: time.AfterFunc(patience, func() { cancel(errStalled) })}
	return context.WithValue(ctx, watchdogKey{}, w), func() {
		w.timer.Stop()
		cancel(nil)
	}
}

func (w *watchdog) feed(bytes int) {
	earned := time.Duration(w.moved.Add(int64(bytes))) * (time.Second / slowest)
	w.timer.Reset(min(patience, patience+earned-time.Since(w.start)))
}

// watchedTransport feeds each request's watchdog with the bytes that move.
type watchedTransport struct{ next http.RoundTripper }

func (t watchedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	w, ok := request.Context().Value(watchdogKey{}).(*watchdog)
	if !ok {
		return t.next.RoundTrip(request)
	}
	if request.Body != nil && request.Body != http.NoBody {
		request = request.Clone(request.Context())
		request.Body = watchedBody{request.Body, w}
	}
	response, err := t.next.RoundTrip(request)
	if err == nil {
		response.Body = watchedBody{response.Body, w}
	}
	return response, err
}

type watchedBody struct {
	io.ReadCloser
	watchdog *watchdog
}

func (b watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if n > 0 {
		b.watchdog.feed(n)
	}
	return n, err
}
