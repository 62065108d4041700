package api

import (
	"context"
	"io"
	"net/http"
	"strings"
)

// OnNode returns a client whose calls are for one node of a fleet, through whichever
// node c calls. See NodeHeader. An empty id names none.
func (c *Client) OnNode(id string) *Client {
	copied := *c
	copied.node = strings.TrimSpace(id)
	return &copied
}

// Cluster lists the fleet's nodes.
func (c *Client) Cluster(ctx context.Context) (*Cluster, error) {
	return call[Cluster](ctx, c, request{method: http.MethodGet, path: []string{"cluster"}})
}

// Cordon has a node take no new sandboxes until Uncordon, even if it restarts.
func (c *Client) Cordon(ctx context.Context, node string) error {
	return c.OnNode(node).do(ctx, request{method: http.MethodPost, path: []string{"node", "cordon"}})
}

// Uncordon has a node take sandboxes again, and ends its drain.
func (c *Client) Uncordon(ctx context.Context, node string) error {
	return c.OnNode(node).do(ctx, request{method: http.MethodPost, path: []string{"node", "uncordon"}})
}

// Drain cordons a node, and returns once its running sandboxes are on other nodes and
// its paused ones in the store. report, if not nil, hears of each. It fails if any could
// not leave. A drain ends with ctx, and can be started again.
func (c *Client) Drain(ctx context.Context, node string, report func(DrainEvent)) error {
	done := false
	err := stream(ctx, c.OnNode(node), request{method: http.MethodPost, path: []string{"node", "drain"}}, func(e DrainEvent) error {
		switch {
		case e.Sandbox == "" && e.Error != nil:
			return e.Error
		case e.Done:
			done = true
		case report != nil:
			report(e)
		}
		return nil
	})
	if err == nil && !done {
		return c.broken(ctx, io.ErrUnexpectedEOF)
	}
	return err
}

// RemoveNode takes a node that is down out of the fleet for good.
func (c *Client) RemoveNode(ctx context.Context, node string) error {
	return c.do(ctx, request{method: http.MethodPost, path: []string{"cluster", "remove"}, value: RemoveNodeRequest{Node: node}})
}

// Prefetch returns once each of the chosen nodes has the template ready, or has failed.
func (c *Client) Prefetch(ctx context.Context, r PrefetchRequest) ([]Prefetched, error) {
	result, err := callValue[PrefetchResult](ctx, c, request{method: http.MethodPost, path: []string{"cluster", "prefetch"}, value: r})
	return result.Nodes, err
}
