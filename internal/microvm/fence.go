package microvm

import (
	"io"
	"net/http"
)

// A Fence returns why nothing may pass to or from a guest at this instant, or nil.
type Fence func() error

// SetFence has f asked before each piece of a process call, a file call or a connection
// to a port is passed on. It must come before the first of those.
func (a *Agent) SetFence(f Fence) { a.fence = f }

// pass asks the fence about one such piece, and counts it.
func (a *Agent) pass() error {
	if a.passed.Add(1); a.fence == nil {
		return nil
	}
	return a.fence()
}

func (f Fence) roundTrip(do func(*http.Request) (*http.Response, error), request *http.Request) (*http.Response, error) {
	if err := f(); err != nil {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, err
	}
	if request.Body != nil && request.Body != http.NoBody {
		request = request.WithContext(request.Context())
		request.Body = fencedBody{request.Body, f}
	}
	response, err := do(request)
	if err != nil {
		return nil, err
	}
	if err := f(); err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	response.Body = fencedBody{response.Body, f}
	return response, nil
}

type fencedBody struct {
	io.ReadCloser
	fence Fence
}

// Read asks after reading, since that may have taken long.
func (b fencedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if shut := b.fence(); shut != nil {
		return 0, shut
	}
	return n, err
}
