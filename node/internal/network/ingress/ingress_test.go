package ingress

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/coder/websocket"

	"github.com/kilnvm/kiln/api"
)

const (
	id     = "abcdefghijklmnopqrstuvwxyz"
	host   = "80-" + id + ".sbx.test"
	apiKey = "e2b_0123456789abcdef0123456789abcdef01234567"
)

var token = NewToken()

// A rig is a Server before an API that answers 418, with one private sandbox whose
// ports all lead to an application on loopback.
type rig struct {
	*httptest.Server
	stop    func()
	opened  atomic.Int32
	open    sync.WaitGroup
	audited chan api.AuditEntry
}

type testPort struct {
	http.RoundTripper
	ctx   context.Context
	close func()
}

func (p testPort) Context() context.Context { return p.ctx }
func (p testPort) Explain(err error) error  { return err }
func (p testPort) Close()                   { p.close() }

func newRig(t *testing.T, application http.HandlerFunc) *rig {
	return startRig(t, (*httptest.Server).Start, application)
}

func startRig(t *testing.T, start func(*httptest.Server), application http.HandlerFunc) *rig {
	guest := httptest.NewServer(application)
	transport := &http.Transport{DisableCompression: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", guest.Listener.Addr().String())
	}}
	r := &rig{audited: make(chan api.AuditEntry, 1000)}
	server := &Server{
		Domain: "sbx.test",
		Audit:  func(_ context.Context, e api.AuditEntry, _ bool) { r.audited <- e },
		Authorize: func(asked string, _ int, proof Proof) (string, error) {
			if asked != id || !proof.Shows(token) && !proof.Signature.IsBy(token) {
				return "", api.Errorf(api.CodeUnauthorized, "no")
			}
			return "tenant", nil
		},
		FindSigner: func(_ context.Context, _ string, s Signature) string { return map[bool]string{true: id}[s.IsBy(token)] },
		Open: func(ctx context.Context, _, _ string, _ int) (Port, error) {
			r.opened.Add(1)
			r.open.Add(1)
			return testPort{transport, ctx, r.open.Done}, nil
		},
	}
	server.Stopping, r.stop = context.WithCancel(t.Context())
	r.Server = httptest.NewUnstartedServer(server.Before(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })))
	start(r.Server)
	t.Cleanup(func() {
		r.Close()
		guest.CloseClientConnections()
		guest.Close()
	})
	return r
}

// request has headers given as "Name: value".
func (r *rig) request(t *testing.T, target string, headers ...string) *http.Request {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, r.URL+target, nil)
	must(t, err)
	for _, header := range headers {
		if name, value, _ := strings.Cut(header, ": "); name == "Host" {
			request.Host = value
		} else {
			request.Header.Add(name, value)
		}
	}
	return request
}

type reply struct {
	status int
	header http.Header
	text   string
}

func (r *rig) get(t *testing.T, target string, headers ...string) reply {
	t.Helper()
	response, err := r.Client().Transport.RoundTrip(r.request(t, target, headers...))
	must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	return reply{response.StatusCode, response.Header, string(text)}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func dump(w http.ResponseWriter, r *http.Request) {
	text, _ := httputil.DumpRequest(r, true)
	_, _ = w.Write(text)
}

var (
	byHost    = "Host: " + host
	withToken = "Kiln-Token: " + token
	cookie    = "Cookie: kiln_token=" + token
	byHeader  = []string{"Kiln-Sandbox: " + id, "Kiln-Port: 80", withToken}
)

func TestWhoGetsThrough(t *testing.T) {
	r := newRig(t, dump)
	for _, test := range []struct {
		status  int
		target  string
		headers []string
	}{
		{200, "/", []string{byHost, withToken}},
		{200, "/v1/sandboxes", []string{"Host: " + strings.ToUpper(host) + ".:7070", withToken}},
		{200, "/?kiln_token=" + token, []string{byHost}},
		{200, "/healthz", byHeader},
		{200, "/", []string{"E2b-Sandbox-Id: " + id, "E2b-Sandbox-Port: 80", "E2B-Traffic-Access-Token: " + token}},
		{200, "/", []string{byHost, withToken, "Kiln-Sandbox: other", "Kiln-Port: x"}},
		{200, "/", []string{byHost, "Cookie: kiln_token=planted; kiln_token=" + token, "Origin: http://" + host}},
		{200, "/", []string{byHost, cookie, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Mode: navigate"}},
		{401, "/", []string{byHost}},
		{401, "/", []string{byHost, "Authorization: Bearer " + apiKey}},
		{401, "/", []string{byHost, cookie, "Origin: http://80-other.sbx.test"}},
		{401, "/", []string{byHost, cookie, "Origin: null"}},
		{401, "/", []string{byHost, cookie, "Sec-Fetch-Site: same-site", "Sec-Fetch-Mode: no-cors"}},
		{401, "/", []string{"Kiln-Sandbox: " + id, "Kiln-Port: 80", cookie}},
		{400, "/", []string{"Kiln-Sandbox: " + id, withToken}},
		{400, "/", []string{"Kiln-Port: 80"}},
		{400, "/", []string{"Kiln-Sandbox: " + id, "Kiln-Port: -1", withToken}},
		{400, "/", []string{"Host: 0-" + id + ".sbx.test", withToken}},
		{400, "/", []string{"Host: 65536-" + id + ".sbx.test", withToken}},
		{418, "/", nil},
		{418, "/", []string{"Host: api.sbx.test"}},
		{418, "/", []string{"Host: 80-" + id + ".other.test", withToken}},
	} {
		before := r.opened.Load()
		got := r.get(t, test.target, test.headers...)
		if opened := r.opened.Load() > before; got.status != test.status || opened != (test.status == 200) {
			t.Errorf("%s %q: got %d, want %d; opened %v", test.target, test.headers, got.status, test.status, opened)
		}
	}
}

func TestCredentialsStayOutOfTheGuest(t *testing.T) {
	r := newRig(t, dump)
	basic := func(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }
	for _, secret := range []string{apiKey, token, NewToken()} {
		got := r.get(t, "/?a=%2f;b&key="+strings.Replace(secret, "_", "%5F", 1)+"&kiln_token=x&z", append([]string{
			"Authorization: Bearer " + secret, "Authorization: " + basic(":"+secret), "X-API-Key: " + secret, "Anything: <" + secret + ">",
			"Referer: http://" + host + "/?kiln_token=" + secret, "Cookie: kiln_token=x; own=1; key=" + secret, "E2B-Traffic-Access-Token: x",
		}, byHeader...)...).text
		for _, word := range []string{secret[4:], "Authorization", "Kiln-", "kiln_", "E2b"} {
			if strings.Contains(got, word) {
				t.Errorf("the guest saw %q in:\n%s", word, got)
			}
		}
		if !strings.Contains(got, "GET /?a=%2f;b&z ") || !strings.Contains(got, "Cookie: own=1\r") {
			t.Errorf("more than credentials is gone from:\n%s", got)
		}
	}
	for _, own := range []string{"Authorization: Bearer mine", "Authorization: " + basic("me:mine"), "X-Api-Key: mine", "Cookie: a=1;b=\"2\"", byHost} {
		if got := r.get(t, "//a/../%2F", byHost, withToken, own).text; !strings.Contains(got, own+"\r") || !strings.HasPrefix(got, "GET //a/../%2F ") {
			t.Errorf("%q or the path did not reach the guest:\n%s", own, got)
		}
	}
	if got := r.get(t, "/", append([]string{"Connection: Upgrade", "Upgrade: h2c"}, byHeader...)...).text; strings.Contains(got, "Upgrade") {
		t.Errorf("the guest was offered the whole connection:\n%s", got)
	}
}

func TestALinkLeavesItsTokenInACookie(t *testing.T) {
	r := newRig(t, dump)
	got := r.get(t, "//example.com/a?kiln_token="+token+"&b=1", byHost, "Accept: text/html")
	if got.status != http.StatusSeeOther || got.header.Get("Location") != "//"+host+"//example.com/a?b=1" ||
		got.header.Get("Set-Cookie") != "kiln_token="+token+"; Path=/; HttpOnly; SameSite=Lax" || r.opened.Load() != 0 {
		t.Errorf("got %+v", got)
	}
	if got := r.get(t, "/?kiln_token="+NewToken(), byHost, "Accept: text/html"); got.status != http.StatusUnauthorized || got.header.Get("Set-Cookie") != "" {
		t.Errorf("with a wrong token, got %+v", got)
	}
}

func TestAGuestSpeaksOnlyForItsPort(t *testing.T) {
	r := newRig(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Set-Cookie"] = []string{"a=1; domain = sbx.test; Path=/", "kiln_token=x"}
		for _, name := range []string{api.ErrorHeader, "Alt-Svc", "Clear-Site-Data", "Service-Worker-Allowed", "Cache-Control"} {
			w.Header().Set(name, "guest")
		}
	})
	for _, test := range []struct {
		headers []string
		want    string
	}{
		{[]string{byHost, withToken}, "map[Cache-Control:[guest] Service-Worker-Allowed:[guest] Set-Cookie:[a=1; Path=/]]"},
		{byHeader, "map[Cache-Control:[no-store] Content-Security-Policy:[sandbox] Set-Cookie:[a=1; Path=/] X-Content-Type-Options:[nosniff]]"},
	} {
		got := r.get(t, "/", test.headers...).header
		got.Del("Date")
		if got.Del("Content-Length"); fmt.Sprint(got) != test.want {
			t.Errorf("got  %v\nwant %s", got, test.want)
		}
	}
}

func TestStreamsFlowBothWaysUntilTheClientLeaves(t *testing.T) {
	converse(t, (*httptest.Server).Start)
	converse(t, func(s *httptest.Server) {
		s.EnableHTTP2 = true
		s.StartTLS()
	})
}

// converse sends each line only once the one before has come back, so any buffering hangs.
func converse(t *testing.T, start func(*httptest.Server)) {
	left := make(chan struct{})
	r := startRig(t, start, func(w http.ResponseWriter, r *http.Request) {
		defer close(left)
		_ = http.NewResponseController(w).EnableFullDuplex()
		for lines := bufio.NewScanner(r.Body); http.NewResponseController(w).Flush() == nil && lines.Scan(); {
			fmt.Fprintln(w, lines.Text())
		}
		<-r.Context().Done()
	})
	body, send := io.Pipe()
	request := r.request(t, "/", byHost, withToken)
	request.Method, request.Body = http.MethodPost, body
	response, err := r.Client().Do(request)
	must(t, err)
	for i, lines := 0, bufio.NewScanner(response.Body); i < 3; i++ {
		if fmt.Fprintln(send, i); !lines.Scan() || lines.Text() != fmt.Sprint(i) {
			t.Fatalf("line %d came back as %q: %v", i, lines.Text(), lines.Err())
		}
	}
	send.Close()
	response.Body.Close()
	<-left
	r.open.Wait()
}

func TestWebSocketsPassIntactAndEndWithTheNode(t *testing.T) {
	r := newRig(t, func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"chat"}})
		if err != nil {
			return
		}
		defer func() { _ = conn.CloseNow() }()
		conn.SetReadLimit(-1)
		kind, message, err := conn.Read(t.Context())
		for err == nil { // until every buffer on the way is full
			err = conn.Write(t.Context(), kind, message)
		}
	})
	conn, _, err := websocket.Dial(t.Context(), r.URL+"/?kiln_token="+token, &websocket.DialOptions{Host: host, Subprotocols: []string{"chat"}}) //nolint:bodyclose // the library does
	must(t, err)
	defer func() { _ = conn.CloseNow() }()
	conn.SetReadLimit(-1)
	sent := make([]byte, 1<<20)
	rand.Read(sent)
	must(t, conn.Write(t.Context(), websocket.MessageBinary, sent))
	if kind, got, err := conn.Read(t.Context()); err != nil || kind != websocket.MessageBinary || !bytes.Equal(got, sent) || conn.Subprotocol() != "chat" {
		t.Fatalf("got %d bytes of %v by %q: %v", len(got), kind, conn.Subprotocol(), err)
	}
	r.stop()
	r.open.Wait()
}

func TestAStalledClientDoesNotHoldTheNodeUp(t *testing.T) {
	arrived := make(chan struct{}, 2)
	r := newRig(t, func(w http.ResponseWriter, r *http.Request) {
		arrived <- struct{}{}
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.Copy(w, rand.Reader)
	})
	for _, length := range []int{0, 100} { // one never reads, and one never sends its body
		conn, err := net.Dial("tcp", r.Listener.Addr().String())
		must(t, err)
		defer conn.Close()
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\n%s\r\n%s\r\nContent-Length: %d\r\n\r\nx", byHost, withToken, length)
		<-arrived
	}
	r.stop()
	r.open.Wait()
}

func TestAnUnaskedUpgradeIsRefusedAndClosed(t *testing.T) {
	closed := make(chan struct{})
	r := newRig(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: other\r\n\r\n")
		_, _ = io.Copy(io.Discard, conn)
		closed <- struct{}{}
	})
	for _, asked := range [][]string{nil, {"Connection: Upgrade", "Upgrade: websocket"}} {
		if got := r.get(t, "/", append(asked, byHost, withToken)...); got.header.Get(api.ErrorHeader) != string(api.CodeGuestError) {
			t.Errorf("got %+v", got)
		}
		<-closed
	}
}
