package ingress

import (
	"bufio"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/node/internal/problem"
)

// A guest can break an answer whenever it likes, and must not fill the node's log so.
var silent = log.New(io.Discard, "", 0)

func forward(w http.ResponseWriter, r *http.Request, t target, number int, port Port) {
	// An application may answer while the request's body is still coming. Over
	// HTTP/1.1 nobody then reads the rest, so the connection cannot be used again.
	_ = http.NewResponseController(w).EnableFullDuplex()
	body := &watchedBody{ReadCloser: r.Body}
	r.Body = body
	closeIfUnread := func(header http.Header) {
		if r.ProtoMajor == 1 && r.ContentLength != 0 && !body.ended.Load() {
			header.Set("Connection", "close")
		}
	}
	client := &boundWriter{ResponseWriter: w, ctx: r.Context()}
	proxy := httputil.ReverseProxy{
		Transport: port, FlushInterval: -1, BufferPool: &buffers, ErrorLog: silent,
		Rewrite: func(pr *httputil.ProxyRequest) { rewrite(pr, number) },
		ModifyResponse: func(response *http.Response) error {
			confine(response.Header, t)
			if response.StatusCode == http.StatusSwitchingProtocols {
				// The proxy forgets to close it if it refuses the guest's protocol.
				upgraded := response.Body
				context.AfterFunc(r.Context(), func() { _ = upgraded.Close() })
				if response.Request.Header.Get("Upgrade") == "" {
					return errors.New("it switched protocols unasked")
				}
				return nil
			}
			closeIfUnread(response.Header)
			w.Header()["Content-Type"] = nil // if the guest names none, none is guessed
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if !client.hijacked {
				closeIfUnread(w.Header())
				refuse(w, problem.From(port.Explain(err), api.CodeGuestError))
			}
		},
	}
	proxy.ServeHTTP(client, r)
}

// A boundWriter's connection ends with ctx, even once the proxy has hijacked it.
type boundWriter struct {
	http.ResponseWriter
	ctx      context.Context
	hijacked bool
}

func (w *boundWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *boundWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	w.hijacked = true
	context.AfterFunc(w.ctx, func() { duplex.Reset(conn) })
	return duplex.Unread(conn, buffered.Reader), buffered, nil
}

func rewrite(pr *httputil.ProxyRequest, port int) {
	out := pr.Out
	out.URL.Scheme, out.URL.Host, out.URL.User = "http", "guest:"+strconv.Itoa(port), nil
	out.URL.RawQuery, out.Trailer = cleanQuery(pr.In.URL.RawQuery), nil
	cleanHeader(out.Header)
	// After an upgrade to HTTP/2, the client's later requests to this address
	// would go straight to the guest, keys and all.
	if strings.Contains(strings.ToLower(out.Header.Get("Upgrade")), "h2") {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
	if pr.SetXForwarded(); isSecure(pr.In) {
		out.Header.Set("X-Forwarded-Proto", "https")
	}
}

type watchedBody struct {
	io.ReadCloser
	ended atomic.Bool
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.ended.Store(true)
	}
	return n, err
}

var buffers bufferPool

type bufferPool struct{ pool sync.Pool }

const bufferSize = 32 << 10

func (p *bufferPool) Get() []byte {
	if buffer, ok := p.pool.Get().(*[bufferSize]byte); ok {
		return buffer[:]
	}
	return make([]byte, bufferSize)
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*[bufferSize]byte)(buffer)) }
