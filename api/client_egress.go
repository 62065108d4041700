package api

import (
	"context"
	"iter"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// CheckEgress asks whether a sandbox may reach a destination, which is written
// [udp://]HOST[:PORT]. With no sandbox it asks the default policy. The node looks up
// a name that the policy admits, and dials nothing.
func (c *Client) CheckEgress(ctx context.Context, sandbox, destination string) (*EgressVerdict, error) {
	query := url.Values{"destination": {destination}}
	if sandbox != "" {
		query.Set("sandbox", sandbox)
	}
	return call[EgressVerdict](ctx, c, request{method: http.MethodGet, path: []string{"egress", "check"}, query: query})
}

// EgressLog yields the node's egress decisions, oldest first.
func (c *Client) EgressLog(ctx context.Context, o EgressLogOptions) iter.Seq2[EgressDecision, error] {
	query := queryOf(map[string]string{
		"tenant": o.Tenant, "sandbox": o.Sandbox, "host": o.Host,
		"source_port": strconv.Itoa(int(o.SourcePort)), "denied": strconv.FormatBool(o.Denied),
	}, map[string]time.Time{"since": o.Since, "until": o.Until})
	return entries(ctx, c, request{method: http.MethodGet, path: []string{"egress", "log"}, query: query}, func(d EgressDecision) *Error { return d.Error })
}
