// Package forward carries local TCP connections to a sandbox's ports.
package forward

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
)

// A Route leads from a local listener to a port in the sandbox.
type Route struct {
	Listener net.Listener
	Port     int
}

// Serve runs until ctx ends, or a connection finds that the sandbox or the key is
// gone. Other failures may pass, so they cost only their connection, and go to
// report. Serve closes the listeners.
func Serve(ctx context.Context, c *api.Client, id string, routes []Route, report func(error)) error {
	serving, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	carry := func(local net.Conn, port int) {
		tunnel, err := c.Dial(serving, id, port)
		if err == nil {
			duplex.Join(serving, local, tunnel)
			return
		}
		if code := api.CodeOf(err); code == api.CodeSandboxNotFound || code == api.CodeUnauthorized || code == api.CodeForbidden {
			stop(err)
		} else if serving.Err() == nil {
			report(err)
		}
		duplex.Reset(local)
	}
	var work sync.WaitGroup
	for _, route := range routes {
		context.AfterFunc(serving, func() { _ = route.Listener.Close() })
		work.Go(func() {
			for serving.Err() == nil {
				local, err := route.Listener.Accept()
				if err == nil {
					work.Go(func() { carry(local, route.Port) })
				} else if serving.Err() == nil {
					report(err) // out of descriptors, most likely
					time.Sleep(time.Second)
				}
			}
		})
	}
	work.Wait()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return context.Cause(serving)
}
