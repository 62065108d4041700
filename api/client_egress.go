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
	query := logQuery(o.Since, o.Until, map[string]string{
		"tenant": o.Tenant, "sandbox": o.Sandbox, "host": o.Host,
		"source_port": strconv.Itoa(int(o.SourcePort)), "denied": strconv.FormatBool(o.Denied),
	})
	return sequence(func(emit func(EgressDecision) error) error {
		return stream(ctx, c, request{method: http.MethodGet, path: []string{"egress", "log"}, query: query}, func(d EgressDecision) error {
			if d.Error != nil {
				return d.Error
			}
			return emit(d)
		})
	})
}

// logQuery selects from a log by those of its arguments that are set.
func logQuery(since, until time.Time, filters map[string]string) url.Values {
	query := url.Values{}
	for name, value := range filters {
		if value != "" {
			query.Set(name, value)
		}
	}
	for name, at := range map[string]time.Time{"since": since, "until": until} {
		if !at.IsZero() {
			query.Set(name, at.Format(time.RFC3339Nano))
		}
	}
	return query
}
