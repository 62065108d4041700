package registry

import (
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// limiting is a registry that refuses until a time, and says so.
type limiting struct {
	until time.Time
	says  string
}

func (l limiting) RoundTrip(r *http.Request) (*http.Response, error) {
	response := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Retry-After": {l.says}}, Body: io.NopCloser(strings.NewReader("{}")), Request: r}
	if time.Now().Before(l.until) {
		response.StatusCode = http.StatusTooManyRequests
	}
	return response, nil
}

func TestAPullWaitsAsLongAsItIsTold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, wait := range []time.Duration{40 * time.Second, time.Hour} {
			for _, asDate := range []bool{false, true} {
				start := time.Now()
				registry := limiting{start.Add(wait), strconv.Itoa(int(wait.Seconds()))}
				if asDate {
					registry.says = registry.until.UTC().Format(http.TimeFormat)
				}
				s := &session{Client: &Client{Backoff: time.Second, Note: func(string) {}}, http: &http.Client{Transport: registry}}
				_, err := s.document(t.Context(), "manifests/latest")
				if took := time.Since(start); wait < longestWait && (err != nil || took != wait) || wait > longestWait && (err == nil || took != 0) {
					t.Errorf("told %q: %v after %v", registry.says, err, took)
				}
			}
		}
	})
}
