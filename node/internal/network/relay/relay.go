// Package relay passes one HTTP request on and its answer back, both as streams: to a
// guest's port, or to another node.
package relay

import (
	"bufio"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
)

// A guest can break an answer whenever it likes, and must not fill the node's log so.
var silent = log.New(io.Discard, "", 0)

// Rules say where a request goes, and what changes on the way.
type Rules struct {
	Transport http.RoundTripper
	Rewrite   func(*httputil.ProxyRequest)
	// Inspect sees the answer before the client does, and may change or refuse it.
	Inspect func(*http.Response) error
}

// Pass relays r until its context ends. It returns an error only if it has not
// answered, and leaves r's body open.
func Pass(w http.ResponseWriter, r *http.Request, rules Rules) (failure error) {
	// An application may answer while the request's body is still coming. Over
	// HTTP/1.1 nobody then reads the rest, so the connection cannot be used again.
	_ = http.NewResponseController(w).EnableFullDuplex()
	body := &watchedBody{Reader: r.Body}
	r = r.WithContext(r.Context())
	r.Body = io.NopCloser(body)
	closeIfUnread := func(header http.Header) {
		if r.ProtoMajor == 1 && r.ContentLength != 0 && !body.ended.Load() {
			header.Set("Connection", "close")
		}
	}
	client := &boundWriter{ResponseWriter: w, ctx: r.Context()}
	proxy := httputil.ReverseProxy{
		Transport: rules.Transport, FlushInterval: -1, BufferPool: &buffers, ErrorLog: silent,
		Rewrite: func(pr *httputil.ProxyRequest) {
			Verbatim(pr)
			rules.Rewrite(pr)
		},
		ModifyResponse: func(response *http.Response) error {
			if err := rules.Inspect(response); err != nil || response.StatusCode == http.StatusSwitchingProtocols {
				return err
			}
			closeIfUnread(response.Header)
			AddNothing(w.Header())
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if !client.hijacked {
				closeIfUnread(w.Header())
				failure = err
			}
		},
	}
	// The proxy panics if the answer breaks off. The server would then close the connection
	// in good order, which some clients take for a malformed answer and not for a lost one.
	broken := true
	defer func() {
		if broken && r.ProtoMajor == 1 {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				duplex.Reset(conn)
			}
		}
	}()
	proxy.ServeHTTP(client, r)
	broken = false
	return failure
}

// CutWhen calls cancel once ended is done, and has w's connection give up: a client that
// has stopped reading or sending would hold its handler. It does neither once stop has returned.
func CutWhen(ended context.Context, w http.ResponseWriter, cancel func()) (stop func()) {
	done := make(chan struct{})
	prevent := context.AfterFunc(ended, func() {
		defer close(done)
		cancel()
		_ = http.NewResponseController(w).SetReadDeadline(time.Now())
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Second))
	})
	return func() {
		if !prevent() {
			<-done
		}
	}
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

type watchedBody struct {
	io.Reader
	ended atomic.Bool
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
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
