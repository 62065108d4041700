package storetest

import (
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/store"
)

// A Link stands on loopback in front of an S3 server. It counts what passes, and can give the
// server a latency and a bandwidth.
type Link struct {
	// Options are the server's, with the link as the endpoint.
	Options store.S3Options

	front    *httptest.Server
	requests atomic.Int64
	down, up lane
}

// Traffic is what has passed a Link. The bytes are those of bodies.
type Traffic struct{ Requests, Downloaded, Uploaded int64 }

// Since is what has passed after an earlier count.
func (t Traffic) Since(earlier Traffic) Traffic {
	return Traffic{t.Requests - earlier.Requests, t.Downloaded - earlier.Downloaded, t.Uploaded - earlier.Uploaded}
}

// No bucket can have this name.
const trafficPath = "/_traffic"

// NewLink starts a link that holds each request for latency.
func NewLink(server store.S3Options, latency time.Duration) *Link {
	l := &Link{Options: server}
	next := &httputil.ReverseProxy{
		// It leaves the Host header alone, which the signature covers.
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, _ = strings.Cut(server.Endpoint, "://")
			if r.Out.Body != nil {
				r.Out.Body = &paced{ReadCloser: r.Out.Body, lane: &l.up}
			}
		},
		ModifyResponse: func(r *http.Response) error {
			r.Body = &paced{ReadCloser: r.Body, lane: &l.down}
			return nil
		},
		Transport: &http.Transport{MaxIdleConnsPerHost: 64, IdleConnTimeout: 5 * time.Second, DisableCompression: true},
		ErrorLog:  log.New(io.Discard, "", 0),
	}
	l.front = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == trafficPath {
			_ = json.NewEncoder(w).Encode(Traffic{l.requests.Load(), l.down.passed.Load(), l.up.passed.Load()})
			return
		}
		l.requests.Add(1)
		time.Sleep(latency)
		next.ServeHTTP(w, r)
	}))
	l.Options.Endpoint = l.front.URL
	return l
}

// NewFarLink starts the link of the benchmarks: 20 ms, and 100 MiB/s each way.
func NewFarLink(server store.S3Options) *Link {
	l := NewLink(server, 20*time.Millisecond)
	l.down.rate.Store(100 << 20)
	l.up.rate.Store(100 << 20)
	return l
}

// LimitDownloads sets the bandwidth that all downloads share, also those under way. Zero is no limit.
func (l *Link) LimitDownloads(bytesPerSecond int64) { l.down.rate.Store(bytesPerSecond) }

// Close ends the link and its connections.
func (l *Link) Close() {
	l.LimitDownloads(0)
	l.front.CloseClientConnections()
	l.front.Close()
}

// TrafficOf asks the Link that has these options, which may be in another process.
func TrafficOf(t testing.TB, link store.S3Options) (traffic Traffic) {
	t.Helper()
	response, err := http.Get(link.Endpoint + trafficPath)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if err := json.NewDecoder(response.Body).Decode(&traffic); err != nil {
		t.Fatal(err)
	}
	return traffic
}

// A lane is one direction of a link.
type lane struct {
	rate, passed atomic.Int64

	mu   sync.Mutex
	free time.Time // when all that has been let in will have passed
}

// book returns when so many more bytes will have passed.
func (l *lane) book(size int64) time.Time {
	rate := l.rate.Load()
	if rate == 0 {
		return time.Time{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	// Without this slack, each late waking would be lost bandwidth.
	if earliest := time.Now().Add(-2 * time.Millisecond); l.free.Before(earliest) {
		l.free = earliest
	}
	l.free = l.free.Add(time.Duration(size * int64(time.Second) / rate))
	return l.free
}

// firstWindow of each body does not queue, so that small calls stay quick beside large ones.
const firstWindow = 16 << 10

type paced struct {
	io.ReadCloser
	lane *lane
	read int
}

func (p *paced) Read(buffer []byte) (int, error) {
	n, err := p.ReadCloser.Read(buffer)
	p.read += n
	if due := p.lane.book(int64(n)); p.read > firstWindow {
		time.Sleep(time.Until(due))
	}
	p.lane.passed.Add(int64(n))
	return n, err
}
