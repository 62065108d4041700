package e2e

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// The ports of guestServers.
const (
	onLoopback, onLoopback6, onEth0 = 8001, 8002, 8003 // each serves namePath
	showsRequest                    = 8004
	sendsEvents                     = 8005
	echoesWebSocket                 = 8006 // in frames of up to 125 bytes
	echoesBytes                     = 8007
	answersAtEOF                    = 8008
	keepsAlive                      = 8009 // and answers with its host name and a count of the connection's requests
	closedPort                      = 8010
)

const guestServers = `mkdir -p /run/www; cd /run/www
cat >show <<'END'
while read -r line && [ ${#line} -gt 1 ]; do all="$all$line "; done
printf 'HTTP/1.0 200 OK\r\n\r\n%s' "$all"
END
cat >events <<'END'
printf 'HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n'
cat >/dev/null; touch /run/www/left
END
cat >ws <<'END'
while read -r name value && [ ${#name} -gt 1 ]; do case $name in Sec-Web[Ss]ocket-Key:) key=${value%?};; esac; done
accept=$(printf %s258EAFA5-E914-47DA-95CA-C5AB0DC85B11 "$key" | sha1sum | cut -c-40 | xxd -r -p | base64)
printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n' $accept
take() { dd bs=1 count=$1 2>/dev/null | xxd -p -c1; }
while set -- $(take 6) && [ $# = 6 ]; do
	frame="0x$1 $((0x$2 & 127))" mask=$3$4$5$6 i=0
	for byte in $(take $((0x$2 & 127))); do frame="$frame $((0x$byte ^ 0x${mask:$((i % 4 * 2)):2}))"; i=$((i + 1)); done
	printf %02x $frame | xxd -r -p
done
END
cat >alive <<'END'
while read -r line; do
	[ ${#line} -gt 1 ] && continue
	count=$((count + 1)); text="$(hostname) $count"
	printf 'HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s' ${#text} "$text"
done
END
mkdir cgi-bin; (echo '#!/bin/sh'; echo 'printf "Content-Type: text/plain\r\n\r\n"; hostname') >cgi-bin/name; chmod +x cgi-bin/name
httpd -p 127.0.0.1:8001; httpd -p '[::1]:8002'; httpd -p 169.254.1.2:8003
port=8004
for server in 'sh show' 'sh events' 'sh ws' cat 'wc -c' 'sh alive'; do nc -ll -p $port -e $server >/dev/null 2>&1 & port=$((port + 1)); done
until [ $(netstat -ltn | grep -c :800) = 9 ]; do sleep 0.1; done`

const namePath = "/cgi-bin/name"

// A site is a sandbox with guestServers running, as a visitor meets it.
type site struct {
	box
	*api.IngressGrant
}

func (b box) site() site {
	b.t.Helper()
	return site{b, must(b.node.Ingress(b.t.Context(), b.ID, api.IngressRequest{}))(b.t)}
}

func (b box) serveInGuest() site {
	b.t.Helper()
	b.sh(guestServers)
	return b.site()
}

func (s site) in(t testing.TB) site { return site{s.box.in(t), s.IngressGrant} }

// visitor is a client for which every name leads to loopback.
var visitor = &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
	_, port, _ := net.SplitHostPort(address)
	return new(net.Dialer).DialContext(ctx, "tcp", "127.0.0.1:"+port)
}}}

// visit returns a page's text, or the node's refusal. Headers are "Name: value".
func visit(t testing.TB, url string, headers ...string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
	}
	response, err := visitor.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if problem := new(api.Error); response.StatusCode != http.StatusOK {
		return "", errors.Join(problem, json.Unmarshal(text, problem))
	}
	return strings.TrimSpace(string(text)), err
}

func (s site) visit(port int, path string, headers ...string) (string, error) {
	return visit(s.t, s.PortURL(port)+path, append(headers, api.TokenHeader+": "+s.Token)...)
}

func (s site) wantName(port int) {
	s.t.Helper()
	equal(s.t, fmt.Sprint("the name at port ", port), must(s.visit(port, namePath))(s.t), s.ID)
}

func (s site) dial(port int) *api.Tunnel {
	s.t.Helper()
	tunnel := must(s.node.Dial(s.t.Context(), s.ID, port))(s.t)
	s.t.Cleanup(func() { _ = tunnel.Close() })
	check(s.t, tunnel.SetDeadline(time.Now().Add(patience)))
	return tunnel
}

func (s site) webSocket() *websocket.Conn {
	s.t.Helper()
	conn, _, err := websocket.Dial(s.t.Context(), s.PortURL(echoesWebSocket)+"?kiln_token="+s.Token, &websocket.DialOptions{HTTPClient: visitor}) //nolint:bodyclose // the library does
	check(s.t, err)
	s.t.Cleanup(func() { _ = conn.CloseNow() })
	return conn
}

func (b box) update(request api.UpdateRequest) {
	b.t.Helper()
	must(b.node.UpdateSandbox(b.t.Context(), b.ID, request))(b.t)
}

// wantEcho sends random bytes and then a half-close, and expects them back.
func wantEcho(t testing.TB, conn interface {
	io.ReadWriter
	CloseWrite() error
}, size int) {
	t.Helper()
	sent := make([]byte, size)
	rand.Read(sent)
	go func() {
		_, _ = conn.Write(sent)
		_ = conn.CloseWrite()
	}()
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("%d bytes came back for %d, or others: %v", len(got), size, err)
	}
}

func wantEnded(t testing.TB, ws *websocket.Conn, tunnel *api.Tunnel) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if _, _, err := ws.Read(ctx); err == nil || ctx.Err() != nil {
		t.Errorf("the WebSocket did not end: %v", err)
	}
	if _, err := io.ReadAll(tunnel); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the tunnel was not reset: %v", err)
	}
}

func TestIngress(t *testing.T) {
	n := shared(t)
	first := n.create(t, api.CreateRequest{}).serveInGuest()
	sub := func(name string, test func(*testing.T, site)) {
		t.Run(name, func(t *testing.T) { test(t, first.in(t)) })
	}

	sub("any address, by name or by headers", func(t *testing.T, s site) {
		for _, port := range []int{onLoopback, onLoopback6, onEth0} {
			s.wantName(port)
		}
		for _, names := range [][3]string{{api.SandboxHeader, api.PortHeader, api.TokenHeader}, {"E2b-Sandbox-Id", "E2b-Sandbox-Port", "E2B-Traffic-Access-Token"}} {
			equal(t, "the name by "+names[0], must(visit(t, n.url+namePath, names[0]+": "+s.ID, names[1]+": 8001", names[2]+": "+s.Token))(t), s.ID)
		}
		wantError(t, failure(s.visit(closedPort, "/")), api.CodePortClosed, "8010")
		wantError(t, failure(n.Dial(t.Context(), s.ID, closedPort)), api.CodePortClosed, "8010")
		// The agent is not the workload's, and has a token of its own.
		wantError(t, failure(s.visit(api.AgentPort, "/health")), api.CodeUnauthorized)
		wantError(t, failure(n.Dial(t.Context(), s.ID, api.AgentPort)), api.CodePortClosed)
		wantError(t, failure(s.visit(echoesBytes, "/")), api.CodeGuestError, "8007")
		wantError(t, failure(n.Dial(t.Context(), s.ID, 0)), api.CodeInvalidRequest, "1 to 65535")
		wantError(t, failure(n.Dial(t.Context(), "absent", 80)), api.CodeSandboxNotFound)
	})

	sub("WebSockets through a private port", func(t *testing.T, s site) {
		_, refusal, err := websocket.Dial(t.Context(), s.PortURL(echoesWebSocket), &websocket.DialOptions{HTTPClient: visitor}) //nolint:bodyclose // the library does
		if err == nil || refusal == nil || refusal.StatusCode != http.StatusUnauthorized {
			t.Errorf("without the token: %v", err)
		}
		ws := s.webSocket()
		echo := func() {
			for kind, sent := range map[websocket.MessageType]string{websocket.MessageText: "grüße\r\n", websocket.MessageBinary: "\x00\xff\x80\n\x00"} {
				check(t, ws.Write(t.Context(), kind, []byte(sent)))
				gotKind, got, err := ws.Read(t.Context())
				check(t, err)
				equal(t, "the echo", gotKind.String()+string(got), kind.String()+sent)
			}
		}
		echo()
		time.Sleep(rounds(time.Second, 6*time.Minute)) // in a soak, past the server's idle timeout
		s.checkpoint(api.CheckpointRequest{})
		echo()
	})

	sub("events come at once, and the guest hears the client leave", func(t *testing.T, s site) {
		response := must(visitor.Get(s.PortURL(sendsEvents) + "?kiln_token=" + s.Token))(t) //nolint:bodyclose // it is, below
		equal(t, "the first line", must(bufio.NewReader(response.Body).ReadString('\n'))(t), "data: first\n")
		s.sh("test ! -e /run/www/left")
		check(t, response.Body.Close())
		s.sh("until [ -e /run/www/left ]; do sleep 0.1; done")
	})

	sub("keys and tokens", func(t *testing.T, s site) {
		seen := must(s.visit(showsRequest, "/?a=1&kiln_token="+s.Token, "Authorization: Bearer "+n.key, "X-API-Key: "+n.key, "Authorization: Bearer own"))(t)
		wantText(t, seen, "GET /?a=1 ", "Bearer own", s.ID+".localhost")
		_, view, _ := strings.Cut(must(visit(t, n.url+"/v1/sandboxes/"+s.ID, "Authorization: Bearer "+n.key))(t), s.ID)
		if view == "" || strings.Contains(seen, n.key) || strings.Contains(seen+view+n.log(), s.Token) {
			t.Errorf("a key or the token shows in the log, or in:\n%s\n%s", seen, view)
		}
	})

	sub("public ports", func(t *testing.T, s site) {
		for _, step := range []struct {
			ingress api.Ingress
			want    [2]api.Code
		}{
			{api.Ingress{Public: true}, [2]api.Code{}},
			{api.Ingress{PublicPorts: []int{onLoopback}}, [2]api.Code{"", api.CodeUnauthorized}},
			{api.Ingress{}, [2]api.Code{api.CodeUnauthorized, api.CodeUnauthorized}},
		} {
			s.update(api.UpdateRequest{Access: api.Access{Ingress: &step.ingress}})
			for i, port := range []int{onLoopback, onEth0} {
				equal(t, fmt.Sprintf("the code at %d under %+v", port, step.ingress), api.CodeOf(failure(visit(t, s.PortURL(port)+namePath))), step.want[i])
			}
		}
		wrong := api.UpdateRequest{Access: api.Access{Ingress: &api.Ingress{PublicPorts: []int{65536}}}}
		wantError(t, failure(n.UpdateSandbox(t.Context(), s.ID, wrong)), api.CodeInvalidRequest, "65536")
	})

	sub("the CLI", func(t *testing.T, s site) {
		link, _, _ := n.kiln(t, "", "url", s.ID, "8004")
		wantText(t, must(visit(t, strings.TrimSpace(link)))(t), "GET / ")

		cmd := n.command(t.Context(), "port-forward", s.ID, "0:8007", "0:8008")
		lines := bufio.NewReader(must(cmd.StdoutPipe())(t))
		check(t, cmd.Start())
		connect := func() *net.TCPConn {
			address, _, _ := strings.Cut(must(lines.ReadString('\n'))(t), " ")
			wantText(t, address, "127.0.0.1:")
			conn := must(net.Dial("tcp", address))(t)
			t.Cleanup(func() { _ = conn.Close() })
			return conn.(*net.TCPConn)
		}
		wantEcho(t, connect(), 1<<20)
		counter := connect()
		must(io.WriteString(counter, "12345"))(t)
		check(t, counter.CloseWrite())
		equal(t, "the answer after a half-close", string(must(io.ReadAll(counter))(t)), "5\n")
		check(t, cmd.Process.Signal(syscall.SIGINT))
		_ = cmd.Wait()
		equal(t, "the status after SIGINT", cmd.ProcessState.ExitCode(), 130)
	})

	sub("a fork is another sandbox", func(t *testing.T, s site) {
		child := s.fork(1)[0].site()
		wantError(t, failure(visit(t, child.PortURL(onLoopback)+namePath, api.TokenHeader+": "+s.Token)), api.CodeUnauthorized)
		var visitors sync.WaitGroup
		for range 2 {
			visitors.Go(func() {
				for _, each := range []site{s, child, child, s, child, s} {
					if got, err := each.visit(keepsAlive, "/"); !strings.HasPrefix(got, each.ID+" ") {
						t.Errorf("asked %s, and %q answered: %v", each.ID, got, err)
					}
				}
			})
		}
		visitors.Wait()
		eventually(t, func() error {
			if strings.HasSuffix(must(s.visit(keepsAlive, "/"))(t), " 1") {
				return errors.New("no connection is used again, so none could have gone to the wrong guest")
			}
			return nil
		})

		old := child
		child.IngressGrant = must(n.Ingress(t.Context(), child.ID, api.IngressRequest{Rotate: true}))(t)
		child.wantName(onLoopback)
		refused := failure(old.visit(onLoopback, "/"))
		wantError(t, refused, api.CodeUnauthorized, "no such sandbox", "token")
		child.delete()
		equal(t, "the refusal once it is gone", fmt.Sprint(failure(child.visit(onLoopback, "/"))), refused.Error())
	})

	sub("pause, wake and idleness", func(t *testing.T, s site) {
		ws, tunnel := s.webSocket(), s.dial(echoesBytes)
		s.pause(api.PauseRequest{})
		wantEnded(t, ws, tunnel)
		wantError(t, failure(s.visit(onLoopback, "/")), api.CodeSandboxPaused, "kiln resume")
		wantError(t, failure(n.Dial(t.Context(), s.ID, echoesBytes)), api.CodeSandboxPaused)

		s.update(api.UpdateRequest{AutoResume: new(true)})
		wantError(t, failure(visit(t, s.PortURL(onLoopback), api.TokenHeader+": wrong")), api.CodeUnauthorized)
		equal(t, "the state after a wrong token", s.get().State, api.StatePaused)
		equal(t, "the answer of the new VM", must(s.visit(keepsAlive, "/"))(t), s.ID+" 1")

		for _, hold := range []func() func() error{
			func() func() error { return s.webSocket().CloseNow },
			func() func() error { return s.dial(echoesBytes).Close },
		} {
			release := hold()
			s.update(api.UpdateRequest{IdleSeconds: new(int64(1))})
			time.Sleep(1500 * time.Millisecond)
			equal(t, "the state with a connection open", s.get().State, api.StateRunning)
			check(t, release())
			s.await(api.StatePaused)
			s.update(api.UpdateRequest{IdleSeconds: new(int64(0))})
		}
	})
}

func TestIngressFollowsKeysAndTenants(t *testing.T) {
	testenv.Slow(t)
	if os.Getenv("KILN_TEST_LAB") != "" {
		t.Skip("does not depend on the VMM, and a template of its own is slow to bake in the lab")
	}
	n, name := shared(t), "ingress-"+strings.ToLower(rand.Text()[:8])
	must(n.CreateTenant(t.Context(), api.CreateTenantRequest{Name: name}))(t)
	t.Cleanup(func() { check(t, n.DeleteTenant(context.Background(), name)) })
	theirs := *n
	theirs.Client = n.AsTenant(name)
	theirs.bakeBusybox(t)
	s := theirs.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}}).serveInGuest()
	withKey := func(scope api.Scope) (*api.Client, string) {
		key := must(theirs.CreateKey(t.Context(), api.CreateKeyRequest{Scope: scope}))(t)
		return must(api.NewClient(n.url, key.Secret))(t), key.ID
	}

	reader, _ := withKey(api.ScopeReadOnly)
	for c, code := range map[*api.Client]api.Code{reader: api.CodeForbidden, n.Client: api.CodeSandboxNotFound} {
		wantError(t, failure(c.Ingress(t.Context(), s.ID, api.IngressRequest{})), code)
		wantError(t, failure(c.Dial(t.Context(), s.ID, echoesBytes)), code)
	}

	owner, id := withKey(api.ScopeTenant)
	ws, tunnel := s.webSocket(), must(owner.Dial(t.Context(), s.ID, echoesBytes))(t)
	defer tunnel.Close()
	check(t, tunnel.SetDeadline(time.Now().Add(patience)))
	check(t, theirs.RevokeKey(t.Context(), id))
	if _, err := io.ReadAll(tunnel); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the tunnel of a revoked key was not reset: %v", err)
	}

	tunnel = s.dial(echoesBytes)
	must(n.UpdateTenant(t.Context(), name, api.UpdateTenantRequest{Suspended: new(true)}))(t)
	wantError(t, failure(s.visit(onLoopback, namePath)), api.CodeTenantSuspended)
	wantEnded(t, ws, tunnel)
	must(n.UpdateTenant(t.Context(), name, api.UpdateTenantRequest{Suspended: new(false)}))(t)
	s.wantName(onLoopback)
}
