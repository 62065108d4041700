package ingress

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/node/internal/network/relay"
	"github.com/kilnvm/kiln/node/internal/problem"
)

func forward(w http.ResponseWriter, r *http.Request, t target, number int, port Port) {
	err := relay.Pass(w, r, relay.Rules{
		Transport: port,
		Rewrite:   func(pr *httputil.ProxyRequest) { rewrite(pr, number) },
		Inspect: func(response *http.Response) error {
			confineHeaders(response.Header, t)
			t.call.answered(response.StatusCode)
			if response.StatusCode == http.StatusSwitchingProtocols {
				// The proxy forgets to close it if it refuses the guest's protocol.
				upgraded := response.Body
				context.AfterFunc(r.Context(), func() { _ = upgraded.Close() })
				if response.Request.Header.Get("Upgrade") == "" {
					return errors.New("it switched protocols unasked")
				}
			}
			return nil
		},
	})
	if err != nil {
		t.refuse(w, problem.From(port.Explain(err), api.CodeGuestError))
	}
}

// cleanedAtEnd is a body whose trailer gets what a header does, once it has arrived.
type cleanedAtEnd struct {
	io.ReadCloser
	trailer http.Header
}

func (b cleanedAtEnd) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		cleanHeader(b.trailer)
	}
	return n, err
}

func rewrite(pr *httputil.ProxyRequest, port int) {
	out := pr.Out
	out.URL.Scheme, out.URL.Host, out.URL.User = "http", "guest:"+strconv.Itoa(port), nil
	out.URL.RawQuery = cleanQuery(out.URL.RawQuery)
	if cleanHeader(out.Header); out.Trailer != nil && out.Body != nil {
		out.Body = cleanedAtEnd{out.Body, out.Trailer}
	}
	out.Header.Del("Forwarded") // a client could say anything, as in the others that the node sets
	out.Header.Del("X-Forwarded-For")
	if port == api.AgentPort {
		out.Header.Del(protocol.TokenHeader) // for the guest's own to take its place
	}
	// After an upgrade to HTTP/2, the client's later requests to this address
	// would go straight to the guest, keys and all. The agent has no use for any.
	if port == api.AgentPort || strings.Contains(strings.ToLower(out.Header.Get("Upgrade")), "h2") {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
	if pr.SetXForwarded(); isSecure(pr.In) {
		out.Header.Set("X-Forwarded-Proto", "https")
	}
}
