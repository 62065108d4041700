package api

import (
	"slices"
	"strconv"
	"strings"
)

// What a request to a sandbox's port carries. None of it reaches the guest.
const (
	// SandboxHeader and PortHeader route a request whose Host names no sandbox.
	SandboxHeader = "Kiln-Sandbox"
	PortHeader    = "Kiln-Port"
	// TokenHeader opens a private port.
	TokenHeader = "Kiln-Token"
	// TokenParameter is TokenHeader as a query parameter, for browsers.
	TokenParameter = "kiln_token"
)

// ErrorHeader holds the Code of an answer that came from the node instead of the
// sandbox's port. A guest cannot send it.
const ErrorHeader = "Kiln-Error"

// TunnelProtocol is the Upgrade header's name for a TCP connection's bytes, unframed.
const TunnelProtocol = "kiln-tcp"

// Two ports give the run of a sandbox, so Ingress.Public leaves them out.
const (
	// AgentPort leads to the guest agent's process and file services, as the E2B SDKs
	// call them. Only IngressGrant.AgentToken opens it.
	AgentPort = 49983
	// InterpreterPort is that of the template InterpreterTemplate.
	InterpreterPort = 49999
)

// Ingress says who may reach a sandbox's ports. A port that it does not make public
// needs the sandbox's token.
type Ingress struct {
	Public      bool  `json:"public,omitempty" doc:"Anyone who knows the sandbox's id may reach every port but 49983 and 49999."`
	PublicPorts []int `json:"public_ports,omitempty" maxItems:"64" doc:"Anyone who knows the sandbox's id may reach these ports."`
	HTTPSPorts  []int `json:"https_ports,omitempty" maxItems:"128" doc:"The guest speaks TLS on these. Their certificates are not checked."`

	Host string `json:"host,omitempty" maxLength:"260" doc:"The Host that the guest is shown instead of the client's, with {port} for the port's number."`
}

// IsPublic reports whether a port needs no token. i may be nil.
func (i *Ingress) IsPublic(port int) bool {
	return i != nil && port != AgentPort && (i.Public && port != InterpreterPort || slices.Contains(i.PublicPorts, port))
}

// IngressRequest asks for the means to reach a sandbox's ports.
type IngressRequest struct {
	Rotate bool `json:"rotate,omitempty" doc:"Replace both tokens. Connections that are open stay so."`
}

// PortMark stands for a port's number in IngressGrant.URL.
const PortMark = "{port}"

// IngressGrant is the means to reach a sandbox's ports.
type IngressGrant struct {
	Token string `json:"token" doc:"Send it in the header Kiln-Token, or the query parameter kiln_token."`
	URL   string `json:"url" doc:"With {port} for the port's number."`

	AgentToken string `json:"agent_token" doc:"In the header X-Access-Token, it opens port 49983: commands and files, as any user."`
}

// PortURL is the address of one port, without the token.
func (g *IngressGrant) PortURL(port int) string {
	return strings.Replace(g.URL, PortMark, strconv.Itoa(port), 1)
}
