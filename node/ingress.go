package node

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
)

// IngressConfig says how sandboxes' ports are reached.
type IngressConfig struct {
	Listen string `toml:"listen"` // If set, the only address that serves ports, and it serves nothing else.
	// What must follow PORT-ID in a port's host name. Empty accepts any, and gives out names
	// under localhost.
	Domain string `toml:"domain"`
}

var domainName = regexp.MustCompile(`^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9-]{0,61}[a-z0-9])?$`)

// domain forgives the spelling of a DNS record.
func (c IngressConfig) domain() string {
	return strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(c.Domain), "*."), ".")
}

func (c IngressConfig) check() error {
	if c.Domain != "" && !domainName.MatchString(c.domain()) {
		return fmt.Errorf(`ingress.domain: %q is not a domain; write one like "sandboxes.example.com", with no scheme or port`, c.Domain)
	}
	return nil
}

// portURL names a sandbox's ports on the listener at address.
func (c IngressConfig) portURL(id string, address *net.TCPAddr, secure bool) string {
	scheme := "http"
	if secure {
		scheme = "https"
	}
	return scheme + "://" + api.PortMark + "-" + id + "." + c.portDomain(address, secure)
}

// portDomain is what follows PORT-ID there.
func (c IngressConfig) portDomain(address *net.TCPAddr, secure bool) string {
	domain := cmp.Or(c.domain(), "localhost")
	if secure && address.Port == 443 || !secure && address.Port == 80 {
		return domain
	}
	return domain + ":" + strconv.Itoa(address.Port)
}

func (c IngressConfig) describe(l listeners, secure bool) api.Ports {
	ports := api.Ports{Domain: c.portDomain(l.forPorts(), secure)}
	if l.operator != nil || l.ingress != nil {
		ports.Listen = l.forPorts().Port
	}
	return ports
}

func (p *parts) newIngress(stopping context.Context) *ingress.Server {
	return &ingress.Server{
		Domain: p.config.Ingress.domain(), Stopping: stopping, Authorize: p.sandboxes.Directory.Authorize,
		Audit: func(ctx context.Context, entry api.AuditEntry, looks bool) {
			entry.Forwarded = fleet.Forwarded(ctx)
			p.audit.Record(ctx, entry, looks)
		},
		FindSigner: p.sandboxes.Directory.Signer,
		Open: func(ctx context.Context, tenant, id string, port int) (ingress.Port, error) {
			return p.sandboxes.Manager.OpenPort(ctx, tenant, id, port)
		},
	}
}
