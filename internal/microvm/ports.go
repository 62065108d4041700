package microvm

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
)

// ErrPortClosed means that nothing in the guest listens on a port.
var ErrPortClosed = errors.New("nothing listens on the port")

// Ports leads to the TCP ports of one VM's workload, by way of its agent. It is safe
// for concurrent use, and has no limits until Limit is called.
type Ports struct {
	agent          *Agent
	transport      *http.Transport
	sent, received *rate.Limiter

	mu         sync.Mutex
	open, most int
}

// chunk is the most that is sent or received between two looks at the bandwidth.
const chunk = 32 << 10

func newPorts(agent *Agent) *Ports {
	p := &Ports{agent: agent, sent: rate.NewLimiter(rate.Inf, chunk), received: rate.NewLimiter(rate.Inf, chunk)}
	p.transport = &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			_, text, _ := net.SplitHostPort(address)
			port, err := strconv.Atoi(text)
			if err != nil {
				return nil, err
			}
			// The transport would let a dial outlast its request, and so Admit's count.
			return p.Dial(ctx.Value(requestKey{}).(context.Context), port)
		},
		// The connection can lead nowhere but into this VM, so a certificate would prove nothing.
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true, ServerName: "localhost"},
		TLSHandshakeTimeout:    DefaultStartTimeout,
		DisableCompression:     true,
		MaxIdleConns:           16,
		MaxIdleConnsPerHost:    16,
		IdleConnTimeout:        30 * time.Second,
		MaxResponseHeaderBytes: 256 << 10,
	}
	return p
}

// Limit sets how many users Admit lets in at once, and the bandwidth that all
// connections share in each direction, open ones included. That must be above zero.
func (p *Ports) Limit(users int, bytesPerSecond int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.most = users
	if limit := rate.Limit(bytesPerSecond); limit != p.sent.Limit() {
		for _, limiter := range []*rate.Limiter{p.sent, p.received} {
			limiter.SetLimit(limit)
			limiter.SetBurst(int(max(chunk, bytesPerSecond/10)))
		}
	}
}

// Admit counts one more user, if there is room. Leave must follow if so.
func (p *Ports) Admit() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.most > 0 && p.open >= p.most {
		return false
	}
	p.open++
	return true
}

// Leave undoes an Admit.
func (p *Ports) Leave() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open--
}

// RoundTrip sends a request to the port that its URL names. The URL's host is ignored.
func (p *Ports) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	return p.transport.RoundTrip(request.WithContext(context.WithValue(ctx, requestKey{}, ctx)))
}

type requestKey struct{}

// Dial connects to a port. The connection ends with the VM.
func (p *Ports) Dial(ctx context.Context, port int) (net.Conn, error) {
	if err := p.agent.pass(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, DefaultStartTimeout)
	defer cancel()
	link, err := p.agent.open(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { duplex.Reset(link) })
	conn, err := p.upgrade(link, port)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = link.Close()
		return nil, err
	}
	return p.pace(conn), nil
}

func (p *Ports) pace(conn net.Conn) net.Conn {
	paced := &pacedConn{Conn: conn, ports: p}
	paced.life, paced.end = context.WithCancel(p.agent.life)
	return paced
}

// upgrade speaks HTTP by hand, because net/http would hide the socket afterwards.
func (p *Ports) upgrade(link net.Conn, port int) (net.Conn, error) {
	request, err := http.NewRequest(http.MethodGet, fmt.Sprintf("%s%s?port=%d", AgentURL, protocol.DialRoute, port), nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Connection", "Upgrade")
	request.Header.Set("Upgrade", protocol.DialProtocol)
	useToken(request.Header, p.agent.token)
	if err := request.Write(link); err != nil {
		return nil, err
	}
	reader := bufio.NewReader(io.LimitReader(link, 16<<10))
	response, err := http.ReadResponse(reader, request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusSwitchingProtocols:
		return duplex.Unread(link, reader), nil
	case http.StatusBadGateway:
		return nil, ErrPortClosed
	}
	var refusal struct{ Message string }
	_ = json.NewDecoder(response.Body).Decode(&refusal)
	return nil, fmt.Errorf("the guest agent answered %d %.200q", response.StatusCode, refusal.Message)
}

// A pacedConn keeps to its VM's bandwidth. Close interrupts its waiting.
type pacedConn struct {
	net.Conn
	ports *Ports
	life  context.Context
	end   context.CancelFunc
}

func (c *pacedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p[:min(len(p), chunk)])
	if n > 0 && c.ports.received.WaitN(c.life, n) != nil {
		return 0, net.ErrClosed
	}
	if shut := c.ports.agent.pass(); shut != nil {
		return 0, shut
	}
	return n, err
}

func (c *pacedConn) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		n := min(len(p)-written, chunk)
		if c.ports.sent.WaitN(c.life, n) != nil {
			return written, net.ErrClosed
		}
		if shut := c.ports.agent.pass(); shut != nil {
			return written, shut
		}
		n, err = c.Conn.Write(p[written : written+n])
		written += n
	}
	return written, err
}

func (c *pacedConn) NetConn() net.Conn { return c.Conn }
func (c *pacedConn) CloseWrite() error { return duplex.CloseWrite(c.Conn) }

func (c *pacedConn) Close() error {
	c.end()
	return c.Conn.Close()
}
