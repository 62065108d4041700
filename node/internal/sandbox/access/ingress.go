package access

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseIngress puts what was asked for, if anything, in record.
func chooseIngress(record *state.Sandbox, asked *api.Ingress) error {
	if asked == nil {
		return nil
	}
	if err := cmp.Or(checkPorts("public_ports", asked.PublicPorts), checkPorts("https_ports", asked.HTTPSPorts)); err != nil {
		return err
	}
	if !httpguts.ValidHostHeader(HostHeader(asked, 1)) {
		return api.Errorf(api.CodeInvalidRequest, "ingress.host: %.80q is not a host; write one like localhost:%s", asked.Host, api.PortMark)
	}
	record.Ingress = &api.Ingress{Public: asked.Public, Host: asked.Host, PublicPorts: asSet(asked.PublicPorts), HTTPSPorts: asSet(asked.HTTPSPorts)}
	return nil
}

func asSet(ports []int) []int { return slices.Compact(slices.Sorted(slices.Values(ports))) }

func checkPorts(field string, ports []int) error {
	for _, port := range ports {
		if port < 1 || port > 65535 {
			return api.Errorf(api.CodeInvalidRequest, "ingress.%s: %d is not a port; give a number from 1 to 65535", field, port)
		}
		if port == api.AgentPort {
			return api.Errorf(api.CodeInvalidRequest, "ingress.%s: %d leads to the guest agent, which is never public and speaks no TLS; serve on another", field, port)
		}
	}
	return nil
}

// HostHeader is what a request to a port has as its Host. It is empty if the guest is to see the client's own.
func HostHeader(i *api.Ingress, port int) string {
	if i == nil {
		return ""
	}
	return strings.ReplaceAll(i.Host, api.PortMark, strconv.Itoa(port))
}

// NewToken gives a sandbox a token of its own, and ends any former.
func NewToken(record *state.Sandbox) { record.IngressToken = ingress.NewToken() }

// AgentToken needs both the guest's token and that of the ports, so neither the guest
// nor a visitor can work it out, and a rotation ends it.
func AgentToken(record *state.Sandbox) string {
	return ingress.AgentToken(record.IngressToken, record.Identity.Token)
}

// Opens reports that a port is public, or that proof is the key to it.
func Opens(record *state.Sandbox, port int, proof ingress.Proof) bool {
	switch {
	case record.State == state.Deleted:
		return false
	case port == api.AgentPort:
		token := AgentToken(record)
		return proof.Shows(token) || proof.Signature.IsBy(token)
	}
	return record.Ingress.IsPublic(port) || proof.Shows(record.IngressToken)
}
