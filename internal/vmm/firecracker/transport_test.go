package firecracker

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	openapi "github.com/go-openapi/runtime/client"

	"github.com/kilnvm/kiln/internal/vmm"
)

// The SDK was generated for a much older transport than the one that it is built with.
func TestCallsAreWhatFirecrackerTakesAndHaveNoTimeoutOfTheirOwn(t *testing.T) {
	defer func(usual time.Duration) { openapi.DefaultTimeout = usual }(openapi.DefaultTimeout)
	openapi.DefaultTimeout = time.Nanosecond
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		// Firecracker's server knows no chunks, and no other type.
		if r.ContentLength != int64(len(body)) || !strings.HasPrefix(string(body), "{") || r.Header.Get("Content-Type") != "application/json" || r.Header.Get("Accept") != "application/json" {
			t.Errorf("%s %s has the length %d, the headers %v and the body %q", r.Method, r.URL, r.ContentLength, r.Header, body)
		}
		w.WriteHeader(http.StatusNoContent)
	}))
	defer server.Close()
	c := newClient(func(context.Context) (net.Conn, error) { return net.Dial("tcp", server.Listener.Addr().String()) })
	defer c.Close()
	ctx := t.Context()
	if err := errors.Join(c.boot(ctx, vmm.Shape{CPUs: 1, Memory: 128 << 20}, nil, cpuTemplate{}), c.load(ctx, vmm.Spec{}),
		c.updateDrive(ctx, "root", "", &vmm.DiskLimit{}), c.setState(ctx, "Paused"), c.snapshot(ctx, "Diff", "memory", "state")); err != nil {
		t.Error(err)
	}
}
