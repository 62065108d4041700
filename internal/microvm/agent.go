package microvm

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem/filesystemconnect"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
)

// AgentURL is the base of requests made with Agent.Do.
const AgentURL = "http://guest"

// Agent is a client of one VM's guest agent. All guests have the same address
// and Go pools connections by address, so no two VMs may share a transport.
type Agent struct {
	Exec       guestv1connect.ExecClient
	Filesystem filesystemconnect.FilesystemClient
	Ports      *Ports

	control   guestv1connect.ControlClient
	token     string
	transport *http.Transport
	dial      func(context.Context) (net.Conn, error)
	// dialled is a connection that the transport has yet to ask for.
	dialled atomic.Pointer[ownedConn]
	fence   Fence
	passed  atomic.Uint64 // see pass

	// life ends with Close, and takes every connection with it. Nothing else
	// would: a dead guest sends no reset.
	life  context.Context
	close context.CancelFunc
}

func newAgent(dial func(context.Context) (net.Conn, error), token string) *Agent {
	a := &Agent{token: token, dial: dial}
	a.life, a.close = context.WithCancel(context.Background())
	a.transport = &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn := a.dialled.Swap(nil)
			if conn == nil {
				var err error
				if conn, err = a.open(ctx); err != nil {
					return nil, err
				}
			}
			return callConn{conn}, nil
		},
		DisableCompression:     true,
		MaxIdleConnsPerHost:    8,
		MaxResponseHeaderBytes: 64 << 10,
	}
	a.Exec = newClient(guestv1connect.NewExecClient, a)
	a.Filesystem = newClient(filesystemconnect.NewFilesystemClient, a)
	a.control = newClient(guestv1connect.NewControlClient, unfenced{a})
	a.Ports = newPorts(a)
	return a
}

func (a *Agent) open(ctx context.Context) (*ownedConn, error) { return a.openBy(ctx, a.dial) }

func (a *Agent) openBy(ctx context.Context, dial func(context.Context) (net.Conn, error)) (*ownedConn, error) {
	if err := a.life.Err(); err != nil {
		return nil, net.ErrClosed
	}
	// The transport lets a dial outlast the request that asked for it.
	ctx, cancel := context.WithTimeout(ctx, DefaultStartTimeout)
	defer cancel()
	defer context.AfterFunc(a.life, cancel)()
	conn, err := dial(ctx)
	if err != nil {
		return nil, err
	}
	// A socket that lingered for a dead guest's farewell would keep the namespace
	// alive for minutes.
	return &ownedConn{conn, context.AfterFunc(a.life, func() { duplex.Reset(conn) })}, nil
}

// preconnect opens the connection that the first call will use. A restored guest takes long
// to answer its first packet, and the time that Wake carries must not age meanwhile.
func (a *Agent) preconnect(ctx context.Context) error {
	conn, err := a.open(ctx)
	a.dialled.Store(conn)
	return err
}

type ownedConn struct {
	net.Conn
	disown func() bool
}

func (c *ownedConn) NetConn() net.Conn { return c.Conn }

func (c *ownedConn) Close() error {
	c.disown()
	return c.Conn.Close()
}

// A callConn carries calls, and so has nothing left to send when it is closed. It ends by a reset,
// since a socket that waited for a halted guest would keep the namespace from its next use.
type callConn struct{ *ownedConn }

func (c callConn) Close() error {
	duplex.Reset(c.ownedConn)
	return nil
}

// Do sends a request with the guest's token, and follows no redirect.
func (a *Agent) Do(request *http.Request) (*http.Response, error) {
	return Fence(a.pass).roundTrip(unfenced{a}.Do, request)
}

// unfenced is for the node's own calls, which carry nothing in or out for the workload.
type unfenced struct{ *Agent }

func (a unfenced) Do(request *http.Request) (*http.Response, error) {
	if _, ok := request.Header[protocol.TokenHeader]; !ok {
		useToken(request.Header, a.token)
	}
	return a.transport.RoundTrip(request)
}

// Request calls one of the agent's HTTP routes.
func (a *Agent) Request(ctx context.Context, method, route string, query url.Values, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, AgentURL+route+"?"+query.Encode(), body)
	if err != nil {
		return nil, err
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/octet-stream")
	}
	return a.Do(request)
}

func useToken(header http.Header, token string) { header.Set(protocol.TokenHeader, token) }

// Close breaks all calls, present and future.
func (a *Agent) Close() error {
	a.close()
	return nil
}
