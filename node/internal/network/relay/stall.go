package relay

import (
	"context"
	"io"
	"net/http"
	"time"
)

// CutIfStalled returns a writer and a request that give up once one read or write has waited
// for the client as long as limit. The handler defers stop.
func CutIfStalled(w http.ResponseWriter, r *http.Request, limit time.Duration) (_ http.ResponseWriter, _ *http.Request, stop func()) {
	stalled, stall := context.WithCancel(context.Background())
	timed := func() *time.Timer { return time.AfterFunc(limit, stall) }
	r = r.WithContext(r.Context())
	r.Body = timedBody{r.Body, timed}
	return timedWriter{w, timed}, r, CutWhen(stalled, w, stall)
}

type timedBody struct {
	io.ReadCloser
	timed func() *time.Timer
}

func (b timedBody) Read(p []byte) (int, error) {
	defer b.timed().Stop()
	return b.ReadCloser.Read(p)
}

type timedWriter struct {
	http.ResponseWriter
	timed func() *time.Timer
}

func (w timedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// WriteHeader sends an informational answer at once.
func (w timedWriter) WriteHeader(status int) {
	defer w.timed().Stop()
	w.ResponseWriter.WriteHeader(status)
}

func (w timedWriter) Write(p []byte) (int, error) {
	defer w.timed().Stop()
	return w.ResponseWriter.Write(p)
}

func (w timedWriter) FlushError() error {
	defer w.timed().Stop()
	return http.NewResponseController(w.ResponseWriter).Flush()
}
