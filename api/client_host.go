package api

import (
	"context"
	"io"
	"iter"
	"net/http"
	"net/url"
	"strconv"
)

// Host describes an appliance. On any other host, this and the calls below fail
// with CodeNotAppliance.
func (c *Client) Host(ctx context.Context) (*Host, error) {
	return call[Host](ctx, c, request{method: http.MethodGet, path: []string{"host"}})
}

// HostLogs reads the host's journal.
func (c *Client) HostLogs(ctx context.Context, o HostLogOptions) iter.Seq2[HostLogEntry, error] {
	query := url.Values{
		"unit": {o.Unit}, "sandbox": {o.Sandbox}, "lines": {strconv.Itoa(o.Lines)},
		"previous": {strconv.FormatBool(o.Previous)}, "follow": {strconv.FormatBool(o.Follow)},
	}
	return entries(ctx, c, request{method: http.MethodGet, path: []string{"host", "logs"}, query: query}, func(e HostLogEntry) *Error { return e.Error })
}

// ApplyHostConfig has the host try a config, and returns before it is applied. The host
// takes it back unless ConfirmHostConfig follows.
func (c *Client) ApplyHostConfig(ctx context.Context, r ApplyConfigRequest) (*HostConfig, error) {
	return call[HostConfig](ctx, c, request{method: http.MethodPut, path: []string{"host", "config"}, value: r})
}

// ConfirmHostConfig keeps the config that is on trial. While that is still being
// applied, and once on each connection from before then, it fails with CodeHostBusy.
func (c *Client) ConfirmHostConfig(ctx context.Context, r ConfirmConfigRequest) error {
	return c.do(ctx, request{method: http.MethodPost, path: []string{"host", "config", "confirm"}, value: r})
}

// UpdateHost writes a bundle into the host's other boot slot, for the next reboot. Without
// force it refuses one that could not resume the host's sandboxes.
func (c *Client) UpdateHost(ctx context.Context, bundle io.Reader, force bool) (*HostChange, error) {
	return call[HostChange](ctx, c, request{
		method: http.MethodPost, path: []string{"host", "update"}, query: url.Values{"force": {strconv.FormatBool(force)}},
		body: bundle, mediaType: "application/octet-stream",
	})
}

// RollbackHost has the next reboot return to the other boot slot, or withdraws an update
// that has not been booted.
func (c *Client) RollbackHost(ctx context.Context, r ForceRequest) (*HostChange, error) {
	return call[HostChange](ctx, c, request{method: http.MethodPost, path: []string{"host", "rollback"}, value: r})
}

// RebootHost returns, with the host as it was, once every sandbox is paused and the
// reboot has begun.
func (c *Client) RebootHost(ctx context.Context, r ForceRequest) (*Host, error) {
	return call[Host](ctx, c, request{method: http.MethodPost, path: []string{"host", "reboot"}, value: r})
}

// HostLock asks an appliance that fails all other calls with CodeHostLocked. It has no node then,
// and a node has neither this route nor that of UnlockHost.
func (c *Client) HostLock(ctx context.Context) (*HostLock, error) {
	return call[HostLock](ctx, c, request{method: http.MethodGet, path: []string{"host", "lock"}})
}

// UnlockHost has a locked appliance open its data disk, seal it again, and go on booting.
func (c *Client) UnlockHost(ctx context.Context, r UnlockRequest) (*UnlockResult, error) {
	return call[UnlockResult](ctx, c, request{method: http.MethodPost, path: []string{"host", "unlock"}, value: r})
}

// StartHostCheck has an appliance check itself, unless it is doing so. HostCheck follows it.
func (c *Client) StartHostCheck(ctx context.Context, r HostCheckRequest) error {
	return c.do(ctx, request{method: http.MethodPost, path: []string{"host", "check"}, value: r})
}

// HostCheck returns the report of an appliance's last check in this boot, as far as it has come.
func (c *Client) HostCheck(ctx context.Context) (*HostCheck, error) {
	return call[HostCheck](ctx, c, request{method: http.MethodGet, path: []string{"host", "check"}})
}
