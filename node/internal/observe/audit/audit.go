// Package audit keeps the trail of calls to a node's API, and of the SDKs' calls to its sandboxes.
package audit

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/linelog"
)

// Whoever has no key, or is past its rate, must not be able to push the rest out.
const refusalsPerSecond, refusalBurst = 10, 100

// A Trail is safe for concurrent use.
type Trail struct {
	// No quota bounds the calls to ports, so they have a log of their own to fill.
	lines, ports *linelog.Log[api.AuditEntry]
	reads        bool
	log          *slog.Logger
	refusals     *rate.Limiter
	omitted      atomic.Int64
}

// Open takes up the trail in a folder. With reads, it also keeps the calls that only look
// at the node's records.
func Open(dir string, bound int64, reads bool, log *slog.Logger) (*Trail, error) {
	timeOf := func(e api.AuditEntry) time.Time { return e.Time }
	lines, err := linelog.Open(dir, bound, timeOf)
	ports, portsErr := linelog.Open(filepath.Join(dir, "ports"), bound, timeOf)
	return &Trail{lines: lines, ports: ports, reads: reads, log: log, refusals: rate.NewLimiter(refusalsPerSecond, refusalBurst)}, cmp.Or(err, portsErr)
}

// Close ends the trail.
func (t *Trail) Close() {
	t.lines.Close()
	t.ports.Close()
}

// Record keeps a call and logs it. looks means that it changes nothing and reaches no guest.
func (t *Trail) Record(ctx context.Context, e api.AuditEntry, looks bool) {
	level, keep := slog.LevelInfo, true
	switch {
	case e.Key == "":
		if keep = t.refusals.Allow(); !keep {
			t.omitted.Add(1)
		}
		level = slog.LevelDebug
	case looks && e.Status != http.StatusForbidden:
		level, keep = slog.LevelDebug, t.reads
	}
	attributes := []any{"operation", e.Operation, "status", e.Status, "seconds", e.Seconds, "tenant", e.Tenant, "key", e.Key, "client", e.Client}
	if e.Sandbox != "" {
		attributes = append(attributes, "sandbox", e.Sandbox)
	}
	if e.Principal != nil {
		attributes = append(attributes, "subject", e.Principal.Subject)
	}
	t.log.Log(ctx, level, "call", attributes...)
	if !keep {
		return
	}
	e.Omitted = t.omitted.Swap(0)
	lines := t.lines
	if e.Port != 0 {
		lines = t.ports
	}
	if err := lines.Append(e.Tenant, e); err != nil {
		t.log.ErrorContext(ctx, "cannot write to the audit trail", "error", err)
	}
}

// Read yields the selected calls, oldest first, until yield returns false.
func (t *Trail) Read(ctx context.Context, o api.AuditOptions, yield func(api.AuditEntry) bool) error {
	is := func(wanted, value string) bool { return wanted == "" || wanted == value }
	return linelog.Each(ctx, o.Tenant, func(e api.AuditEntry) bool {
		who := cmp.Or(e.Principal, &api.Principal{})
		wanted := (is(o.Principal, who.Subject) || o.Principal == who.Name) && is(o.Tenant, e.Tenant) && is(o.Key, e.Key) && is(o.Sandbox, e.Sandbox) && is(o.Request, e.Request) &&
			!e.Time.Before(o.Since) && (o.Until.IsZero() || e.Time.Before(o.Until))
		return !wanted || yield(e)
	}, t.lines, t.ports)
}
