package secret

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress"
)

var (
	standIn = placeholder("TOKEN")
	stars   = strings.Repeat("*", len(value))
)

// A rig is a guest's client, an interceptor and a server, all on loopback.
type rig struct {
	*Service
	client           *http.Client
	requests, denied atomic.Int32
}

type rigOptions struct {
	guestH2, serverH2, untrusted, unbound bool
	definitions                           []Definition
	rules                                 []api.HeaderRule
	aws                                   *api.AWSAccess
}

func newRig(t *testing.T, o rigOptions, handler http.HandlerFunc) *rig {
	r := new(rig)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r.requests.Add(1)
		handler(w, request)
	}))
	server.EnableHTTP2, server.Config.ErrorLog = o.serverH2, silent
	server.StartTLS()
	t.Cleanup(server.Close)
	roots, guestRoots := x509.NewCertPool(), x509.NewCertPool()
	if !o.untrusted {
		roots.AddCert(server.Certificate())
	}
	r.Service = newService(t, Config{Roots: roots, Definitions: o.definitions})
	if o.definitions == nil {
		r.set(t, value)
	}
	guestRoots.AppendCertsFromPEM([]byte(must(r.Prepare(t.Context(), tenant, nil))(t)))
	interceptor := r.Interceptor(Guest{Tenant: tenant, Bindings: bound})
	if o.unbound {
		interceptor = r.Interceptor(Guest{Tenant: tenant, Access: func() api.Access { return api.Access{HeaderRules: o.rules, AWS: o.aws} }})
	}
	route := egress.Route{Host: host, Port: 443, Deny: func(string) { r.denied.Add(1) }, Dial: func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
	}}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() { interceptor.Serve(t.Context(), conn, route) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		serving.Wait()
	})
	r.client = &http.Client{Timeout: time.Minute, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: guestRoots}, ForceAttemptHTTP2: o.guestH2, DisableCompression: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
		},
	}}
	return r
}

func eachProtocol(t *testing.T, test func(*testing.T, rigOptions)) {
	for _, o := range []rigOptions{{}, {guestH2: true}, {serverH2: true}, {guestH2: true, serverH2: true}} {
		t.Run(fmt.Sprintf("guest h2 %v, server h2 %v", o.guestH2, o.serverH2), func(t *testing.T) { test(t, o) })
	}
}

func request(t *testing.T, target string, body []byte, header ...string) *http.Request {
	r := must(http.NewRequestWithContext(t.Context(), http.MethodPost, "https://"+host+target, bytes.NewReader(body)))(t)
	for ; len(header) > 0; header = header[2:] {
		r.Header.Add(header[0], header[1])
	}
	return r
}

type reply struct {
	status          int
	header, trailer http.Header
	body            string
}

func (r *rig) do(t *testing.T, request *http.Request) reply {
	t.Helper()
	response, err := r.client.Do(request)
	check(t, err)
	defer response.Body.Close()
	body := must(io.ReadAll(response.Body))(t)
	return reply{response.StatusCode, response.Header, response.Trailer, string(body)}
}

func TestOnlyHeadersChange(t *testing.T) {
	payload := make([]byte, 1<<20)
	rand.Read(payload)
	copy(payload[1000:], standIn)
	eachProtocol(t, func(t *testing.T, o rigOptions) {
		seen := make(chan string, 1)
		r := newRig(t, o, func(w http.ResponseWriter, r *http.Request) {
			user, password, _ := r.BasicAuth()
			seen <- fmt.Sprint(r.ProtoMajor == 2, " ", r.Host, r.RequestURI, " ", user, ":", password, " ", r.Header["X-Api-Key"], r.Header["X-Forwarded-For"])
			w.Header()["Content-Type"] = nil
			_, _ = w.Write(must(io.ReadAll(r.Body))(t))
		})
		target := "/a%2Fb//c?x=1;y=%zz&t=" + standIn
		sent := request(t, target, payload, "X-Api-Key", "key "+standIn)
		sent.SetBasicAuth("me", standIn)
		got := r.do(t, sent)
		if want, saw := fmt.Sprint(o.serverH2, " ", host, target, " me:", value, " [key ", value, "] []"), <-seen; saw != want {
			t.Errorf("the server saw %s, want %s", saw, want)
		}
		if got.body != string(payload) || got.header["Content-Type"] != nil {
			t.Errorf("the reply changed: %d bytes, %v", len(got.body), got.header)
		}
	})
}

func TestEchoesAreMasked(t *testing.T) {
	eachProtocol(t, func(t *testing.T, o rigOptions) {
		r := newRig(t, o, func(w http.ResponseWriter, r *http.Request) {
			echo := r.Header.Get("Authorization") + " " + value
			w.Header().Set("Link", echo)
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Set("Trailer", "Echo")
			var body io.Writer = w
			if r.URL.Path == "/gzip" {
				w.Header().Set("Content-Encoding", "gzip")
				z := gzip.NewWriter(w)
				defer z.Close()
				body = z
			}
			for i := range echo {
				_, _ = io.WriteString(body, echo[i:i+1])
				w.(http.Flusher).Flush()
			}
			w.Header().Set("Echo", echo)
		})
		basic := request(t, "/", nil)
		basic.SetBasicAuth("u", standIn)
		for sent, want := range map[*http.Request]string{
			request(t, "/", nil, "Authorization", "Bearer "+standIn): "Bearer " + stars,
			basic:                    "Basic " + strings.Repeat("*", 26) + "==",
			request(t, "/gzip", nil): "",
			request(t, "/gzip", nil, "Accept-Encoding", "br, gzip;q=0.5"): "",
		} {
			var hint string
			got := r.do(t, sent.WithContext(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
				Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
					hint = header.Get("Link")
					return nil
				},
			})))
			for _, echo := range []string{hint, got.header.Get("Link"), got.body, got.trailer.Get("Echo")} {
				if strings.TrimSpace(echo) != strings.TrimSpace(want+" "+stars) {
					t.Errorf("%s %v echoed %q", sent.URL, sent.Header, echo)
				}
			}
		}
	})
}

// Each side waits for the other's last word, so any buffering would hang.
func TestStreamsDoNotStall(t *testing.T) {
	eachProtocol(t, func(t *testing.T, o rigOptions) {
		r := newRig(t, o, func(w http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(w).EnableFullDuplex()
			body, flush := io.Writer(w), func() error { return nil }
			if r.Header.Get("Accept-Encoding") == "gzip" {
				w.Header().Set("Content-Encoding", "gzip")
				z := gzip.NewWriter(w)
				defer z.Close()
				body, flush = z, z.Flush
			}
			for lines := bufio.NewScanner(r.Body); lines.Scan(); w.(http.Flusher).Flush() {
				fmt.Fprintf(body, "%s.", lines.Text())
				_ = flush()
			}
		})
		for _, coding := range []string{"identity", "zstd, gzip"} {
			upload, say := io.Pipe()
			sent := request(t, "/", nil, "Accept-Encoding", coding)
			sent.Body, sent.GetBody, sent.ContentLength = upload, nil, -1
			go fmt.Fprintln(say, 0)
			response, err := r.client.Do(sent)
			check(t, err)
			for i, heard := 0, bufio.NewReader(response.Body); i < 3; i++ {
				if got := must(heard.ReadString('.'))(t); got != fmt.Sprint(i, ".") {
					t.Fatalf("heard %q", got)
				}
				fmt.Fprintln(say, i+1)
			}
			say.Close()
			response.Body.Close()
		}
	})
}

func TestWebSockets(t *testing.T) {
	r := newRig(t, rigOptions{serverH2: true}, func(w http.ResponseWriter, r *http.Request) {
		socket, err := websocket.Accept(w, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover, CompressionThreshold: 1})
		if err != nil {
			return
		}
		defer socket.Close(websocket.StatusNormalClosure, "")
		for kind, message, err := socket.Read(r.Context()); err == nil; kind, message, err = socket.Read(r.Context()) {
			_ = socket.Write(r.Context(), kind, append([]byte(r.Header.Get("Authorization")), message...))
		}
	})
	socket, _, err := websocket.Dial(t.Context(), "wss://"+host, &websocket.DialOptions{ //nolint:bodyclose // the socket owns it
		HTTPClient: r.client, HTTPHeader: http.Header{"Authorization": {standIn}}, CompressionMode: websocket.CompressionContextTakeover,
	})
	check(t, err)
	for _, message := range []string{"", value[:4], strings.Repeat("\x00\xff", 10_000)} {
		check(t, socket.Write(t.Context(), websocket.MessageBinary, []byte(message)))
		if _, got, err := socket.Read(t.Context()); err != nil || string(got) != stars+message {
			t.Fatalf("got %.80q, %v", got, err)
		}
	}
	check(t, socket.Close(websocket.StatusNormalClosure, ""))
}

func TestRefusedRequestsReachNoServer(t *testing.T) {
	for _, test := range []struct {
		options rigOptions
		alter   func(*http.Request)
		status  int
		says    string
	}{
		{rigOptions{}, func(r *http.Request) { r.Host = "other.test" }, 421, "other.test"},
		{rigOptions{guestH2: true}, func(r *http.Request) { r.Host = "other.test" }, 421, "other.test"},
		{rigOptions{unbound: true, guestH2: true}, func(r *http.Request) { r.Host = "www." + host }, 421, "www."},
		{rigOptions{unbound: true}, func(r *http.Request) { r.Host = host + ":8443" }, 421, "8443"},
		{rigOptions{unbound: true}, func(r *http.Request) { r.URL.Opaque = "//other.test/" }, 421, "other.test"},
		{rigOptions{unbound: true}, func(r *http.Request) { r.Method = http.MethodConnect }, 403, "own paths"},
		{rigOptions{unbound: true}, func(r *http.Request) { r.Header.Set("Upgrade", "h2c") }, 403, "WebSocket"},
		{rigOptions{}, func(r *http.Request) { r.Header.Set("User-Agent", standIn) }, 403, "only into Authorization and X-Api-Key"},
		{rigOptions{}, func(r *http.Request) { r.Header.Set("X-Api-Key", strings.Repeat(standIn, maxUses)) }, 403, "at most"},
		{rigOptions{untrusted: true}, func(*http.Request) {}, 502, "secrets.ca_file"},
	} {
		r := newRig(t, test.options, func(http.ResponseWriter, *http.Request) {})
		sent := request(t, "/", nil, "Authorization", standIn)
		test.alter(sent)
		if got := r.do(t, sent); got.status != test.status || !strings.Contains(got.body, test.says) || r.requests.Load() != 0 || r.denied.Load() != 1 {
			t.Errorf("want %d %q: got %+v, with %d requests and %d denials", test.status, test.says, got, r.requests.Load(), r.denied.Load())
		}
	}
}

func TestRequestsUnderWayAreBounded(t *testing.T) {
	r := newRig(t, rigOptions{guestH2: true, serverH2: true}, func(w http.ResponseWriter, r *http.Request) {
		if w.(http.Flusher).Flush(); r.URL.Path == "/wait" {
			<-r.Context().Done()
		}
	})
	var last io.Closer
	for range maxRequests {
		response, err := r.client.Do(request(t, "/wait", nil))
		check(t, err)
		defer response.Body.Close()
		last = response.Body
	}
	if got := r.do(t, request(t, "/", nil)); got.status != http.StatusTooManyRequests {
		t.Errorf("one too many got %+v", got)
	}
	last.Close()
	eventually(t, "there is room again", func() bool { return r.do(t, request(t, "/", nil)).status == http.StatusOK })
}

func TestRepliesThatCannotBeMaskedAreWithheld(t *testing.T) {
	r := newRig(t, rigOptions{}, func(w http.ResponseWriter, r *http.Request) {
		if w.Header().Set("Content-Encoding", r.URL.Query().Get("coding")); r.URL.Path == "/" {
			_, _ = io.WriteString(w, "unreadable")
			return
		}
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprintf(conn, "%s\r\n\r\n", value)
	})
	for _, target := range []string{"/?coding=br", "/?coding=zstd", "/?coding=deflate", "/?coding=gzip,gzip", "/?coding=gzip", "/garbled"} {
		if got := r.do(t, request(t, target, nil)); got.status != http.StatusBadGateway || strings.Contains(got.body, value) {
			t.Errorf("%s gave %+v", target, got)
		}
	}
}

type lineChannel chan string

func (c lineChannel) Write(line []byte) (int, error) {
	c <- string(line)
	return len(line), nil
}

func TestBytesPastAReplyStayOutOfTheLog(t *testing.T) {
	r := newRig(t, rigOptions{}, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok%s", value)
	})
	lines := make(lineChannel, 1)
	defer log.SetOutput(log.Writer().(logFilter))
	log.SetOutput(logFilter{lines})
	r.do(t, request(t, "/", nil))
	if line := <-lines; strings.Contains(line, value) {
		t.Error(line)
	}
}

func TestChangesReachAnOpenConnection(t *testing.T) {
	var seen atomic.Value
	handler := func(w http.ResponseWriter, r *http.Request) {
		seen.Store(r.Header.Get("Authorization"))
		_, _ = io.WriteString(w, value)
	}
	expect := func(r *rig, sent, echoed string) {
		t.Helper()
		if got := r.do(t, request(t, "/", nil, "Authorization", standIn)); seen.Load() != sent || got.body != echoed {
			t.Errorf("the server saw %s and the guest %s, want %s and %s", seen.Load(), got.body, sent, echoed)
		}
	}
	r := newRig(t, rigOptions{guestH2: true}, handler)
	expect(r, value, stars)
	r.set(t, newer)
	expect(r, newer, stars)
	must(r.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Value: newer, Hosts: []string{"other.test"}}))(t)
	expect(r, standIn, value)
	r.set(t, value)
	check(t, r.Delete(t.Context(), tenant, "TOKEN"))
	expect(r, standIn, value)
	expect(newRig(t, rigOptions{unbound: true}, handler), standIn, value)

	file := filepath.Join(t.TempDir(), "token")
	check(t, os.WriteFile(file, []byte(value), 0o600))
	r = newRig(t, rigOptions{definitions: []Definition{{Tenant: tenant, Name: "TOKEN", Hosts: []string{host}, File: file}}}, handler)
	expect(r, value, stars)
	check(t, os.Remove(file))
	eventually(t, "the value is withheld", func() bool {
		return r.do(t, request(t, "/", nil, "Authorization", standIn)).status == http.StatusServiceUnavailable
	})
	if got := r.do(t, request(t, "/", nil)); got.body != stars {
		t.Errorf("a request that needs no secret got %+v", got)
	}
}
