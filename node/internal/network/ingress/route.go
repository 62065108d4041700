package ingress

import (
	"cmp"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// The E2B SDKs' names for api.SandboxHeader, api.PortHeader and api.TokenHeader.
const (
	e2bSandboxHeader = "E2b-Sandbox-Id"
	e2bPortHeader    = "E2b-Sandbox-Port"
	e2bTokenHeader   = "E2b-Traffic-Access-Token"
)

// A target is where a request leads, as its sender wrote it.
type target struct {
	id, port string
	// ownOrigin means that the Host names the port, so a browser keeps its pages
	// apart from the API and from other sandboxes.
	ownOrigin bool
	// sdk means that the sender is an E2B SDK, which reads errors in its own way.
	sdk bool
	// signed means that only a link's signature says which sandbox is meant.
	signed bool
	call   *sdkCall
}

var hostLabel = regexp.MustCompile(`^([0-9]+)-([a-z0-9]{26})$`)

// route reports false for a request that is for no sandbox. The Host wins over the
// headers, or a sandbox's page could reach other sandboxes as its own origin.
func route(r *http.Request, domain string) (target, bool) {
	host, _, _ := strings.Cut(strings.ToLower(r.Host), ":")
	label, below, _ := strings.Cut(strings.TrimSuffix(host, "."), ".")
	if match := hostLabel.FindStringSubmatch(label); match != nil && (domain == "" || below == domain) {
		return target{id: match[2], port: match[1], ownOrigin: true, sdk: r.Header.Get(e2bSandboxHeader) != ""}, true
	}
	t := target{
		id:   cmp.Or(r.Header.Get(api.SandboxHeader), r.Header.Get(e2bSandboxHeader)),
		port: cmp.Or(r.Header.Get(api.PortHeader), r.Header.Get(e2bPortHeader)),
		sdk:  r.Header.Get(e2bSandboxHeader) != "",
	}
	if t.id == "" && t.port == "" && r.URL.Path == protocol.FilesRoute {
		t = target{port: agentPort, sdk: true, signed: true}
	}
	return t, t.id != "" || t.port != ""
}

// ParsePort reads a TCP port's number.
func ParsePort(text string) (int, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, api.Errorf(api.CodeInvalidRequest, "%.20q is not a port; give a number from 1 to 65535", text)
	}
	return int(port), nil
}

func (t target) check() (port int, err error) {
	if t.id == "" || t.port == "" {
		return 0, api.Errorf(api.CodeInvalidRequest, "the headers %s and %s go together", api.SandboxHeader, api.PortHeader)
	}
	return ParsePort(t.port)
}
