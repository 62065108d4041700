package node

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/identity"
)

// IdentityConfig makes the node, or its fleet, an OpenID issuer for its sandboxes.
type IdentityConfig struct {
	Issuer      string   `toml:"issuer"`       // The HTTPS URL at which verifiers find the two documents. The same on every node. Empty means that sandboxes have no tokens.
	RotateEvery Duration `toml:"rotate_every"` // How long a key signs. Zero means 90 days.
}

func (c IdentityConfig) check() error {
	if c.RotateEvery.Duration != 0 && c.RotateEvery.Duration < time.Hour {
		return errors.New(`identity.rotate_every must be at least "1h"`)
	}
	if c.Issuer != "" && (!isIssuer(c.Issuer) || strings.HasSuffix(c.Issuer, "/")) {
		return errors.New(`identity.issuer is written like "https://kiln.example.com", with no slash at its end`)
	}
	return nil
}

// isIssuer admits plain HTTP only on loopback.
func isIssuer(text string) bool {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.User != nil || strings.ContainsAny(text, "?#") {
		return false
	}
	address, _ := netip.ParseAddr(u.Hostname())
	return u.Scheme == "https" || u.Scheme == "http" && (address.IsLoopback() || u.Hostname() == "localhost")
}

func (p *parts) openIssuer(ctx context.Context) (err error) {
	c := p.config.Identity
	if c.Issuer == "" {
		return nil
	}
	settings := identity.Config{URL: c.Issuer, RotateEvery: cmp.Or(c.RotateEvery.Duration, 90*day), DB: p.db, Store: p.objects, Sealer: p.secrets.Sealer(), Log: p.log}
	if p.shared != nil {
		settings.Rotated = func(ctx context.Context) { p.shared.tell(ctx, issuerCall, struct{}{}) }
	}
	if p.issuer, err = identity.Open(ctx, settings); err != nil {
		return err
	}
	rpc.Handle(p.peers.Mux, issuerCall, func(ctx context.Context, none struct{}) (struct{}, error) {
		return none, p.issuer.Sync(context.WithoutCancel(ctx)) // the teller may stop waiting first
	})
	p.runJobs(p.issuer.Run)
	return nil
}
