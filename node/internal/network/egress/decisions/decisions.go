// Package decisions keeps the egress log.
package decisions

import (
	"context"
	"net/netip"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/linelog"
)

// A Log is safe for concurrent use.
type Log struct {
	*linelog.Log[api.EgressDecision]
}

// Open takes up the log in a folder.
func Open(dir string, bound int64) (*Log, error) {
	lines, err := linelog.Open(dir, bound, func(d api.EgressDecision) time.Time { return d.Time })
	return &Log{lines}, err
}

// Add appends a decision, with the present time.
func (l *Log) Add(d api.EgressDecision) error {
	d.Time = time.Now().UTC()
	return l.Append(d.Tenant, d)
}

// Read yields the selected decisions, oldest first, until yield returns false.
func (l *Log) Read(ctx context.Context, o api.EgressLogOptions, yield func(api.EgressDecision) bool) error {
	o.Host = strings.ToLower(strings.TrimSuffix(o.Host, "."))
	return linelog.Each(ctx, o.Tenant, func(d api.EgressDecision) bool { return !selects(o, d) || yield(d) }, l.Log)
}

func selects(o api.EgressLogOptions, d api.EgressDecision) bool {
	source, _ := netip.ParseAddrPort(d.Source)
	return (o.Tenant == "" || o.Tenant == d.Tenant) &&
		(o.Sandbox == "" || o.Sandbox == d.Sandbox) &&
		(o.Host == "" || o.Host == d.Name || o.Host == d.Address) &&
		(o.SourcePort == 0 || o.SourcePort == source.Port()) &&
		!d.Time.Before(o.Since) && (o.Until.IsZero() || d.Time.Before(o.Until)) &&
		(!o.Denied || !d.Allowed)
}
