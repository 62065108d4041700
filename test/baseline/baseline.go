// Package baseline starts a node's snapshot without the node, for its creates to be
// measured against. Each way wakes the guest and runs the same command as the node's do.
package baseline

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/google/uuid"

	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
	"github.com/kilnvm/kiln/internal/microvm"
)

// A Guest is a bare client of a guest's agent.
type Guest struct {
	transport *http.Transport
	token     string
	control   guestv1connect.ControlClient
	exec      guestv1connect.ExecClient
}

// Connect returns a client of the agent that dial reaches and that answers to token.
func Connect(dial func(context.Context) (net.Conn, error), token string) *Guest {
	g := &Guest{token: token, transport: &http.Transport{
		DialContext:        func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		DisableCompression: true,
	}}
	plain := connect.WithAcceptCompression("gzip", nil, nil)
	g.control, g.exec = guestv1connect.NewControlClient(g, microvm.AgentURL, plain), guestv1connect.NewExecClient(g, microvm.AgentURL, plain)
	return g
}

// Do implements connect.HTTPClient.
func (g *Guest) Do(request *http.Request) (*http.Response, error) {
	request.Header.Set(protocol.TokenHeader, g.token)
	return g.transport.RoundTrip(request)
}

// Close closes the connection.
func (g *Guest) Close() { g.transport.CloseIdleConnections() }

// firstCommand wakes a restored guest as a new one, and runs the command.
func (g *Guest) firstCommand(ctx context.Context) error {
	defer g.Close()
	token := rand.Text()
	if _, err := g.control.Wake(ctx, connect.NewRequest(&guestv1.WakeRequest{
		UnixNanos: time.Now().UnixNano(), Entropy: []byte(rand.Text() + rand.Text()), Restored: true,
		Token: token, Hostname: strings.ToLower(rand.Text()), BootId: uuid.NewString(),
	})); err != nil {
		return err
	}
	g.token = token
	return g.Run(ctx)
}

// Run runs bench.Command.
func (g *Guest) Run(ctx context.Context) error {
	stream, err := g.exec.Start(ctx, connect.NewRequest(&guestv1.StartRequest{Id: rand.Text(), Attach: true, Command: &guestv1.Command{Argv: bench.Command}}))
	if err != nil {
		return err
	}
	defer stream.Close()
	var output []byte
	for stream.Receive() {
		output = append(output, stream.Msg().GetOutput().GetData()...)
	}
	if stream.Err() == nil && string(output) != bench.Output {
		return fmt.Errorf("the command printed %q", output)
	}
	return stream.Err()
}
