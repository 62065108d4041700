package e2b

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

type newSandbox struct {
	TemplateID          string
	Timeout             *int64
	CPUCount            int
	MemoryMB            int64
	Metadata            map[string]string
	EnvVars             map[string]string
	AllowInternetAccess *bool `json:"allow_internet_access"`
	Network             network
	AutoPause           bool
	AutoPauseMemory     *bool
	AutoResume          struct{ Enabled bool }
	Secure              bool // every sandbox is

	PausedRetentionSeconds json.RawMessage
	MCP                    map[string]any
	IAM                    iam
	VolumeMounts           []struct{ Name, Path string }
}

// create returns the handler for one generation of the route.
func (s *Server) create(defaultTimeout int64) func(*call) (any, error) {
	return withBody(func(c *call, asked newSandbox) (any, error) {
		request, err := asked.translate(defaultTimeout)
		if err != nil {
			return nil, err
		}
		request.IdempotencyKey, request.WaitForRoomSeconds = c.Header.Get(api.IdempotencyKeyHeader), c.waitSeconds
		created, err := c.v1.CreateSandbox(c.ctx, request)
		if api.CodeOf(err) == api.CodeVolumeNotFound { // a 404 would be the template's
			return nil, invalid("%v", err)
		} else if err != nil {
			return nil, err
		}
		return s.connectionInfo(c, *created)
	})
}

func (n newSandbox) translate(defaultTimeout int64) (r api.CreateRequest, err error) {
	if n.MCP != nil {
		return r, unsupported("the option mcp", "start the MCP server in a template, and reach it by getHost")
	}
	if r.Tokens, err = n.IAM.tokens(); err != nil {
		return r, err
	}
	for _, m := range n.VolumeMounts {
		r.Volumes = append(r.Volumes, api.Mount{Volume: m.Name, Path: m.Path})
	}
	r.Template, r.Labels = toRef(cmp.Or(n.TemplateID, api.DefaultTemplate)), n.Metadata
	if r.Size, err = toSize(n.CPUCount, n.MemoryMB); err != nil {
		return r, err
	}
	if r.Lifecycle, err = n.lifecycle(defaultTimeout); err != nil {
		return r, err
	}
	if r.Ingress, err = n.Network.ingress(); err != nil {
		return r, err
	}
	if r.Egress, r.HeaderRules, err = n.Network.translate(n.AllowInternetAccess); err != nil {
		return r, err
	}
	if proxy := n.Network.proxy(); *proxy != (api.Proxy{}) {
		r.Proxy = proxy
	}
	// The SDKs allow the internet unless told otherwise, which is no wish to open a snapshot that was confined.
	if r.Egress.Mode == api.EgressOpen && len(n.Network.AllowOut) == 0 {
		if r.Egress.Mode = ""; len(r.Egress.Deny) == 0 {
			r.Egress = nil
		}
	}
	template, _ := splitRef(r.Template)
	r.Env = map[string]string{"E2B_SANDBOX": "true", "E2B_TEMPLATE_ID": template, protocol.IDVariable: ""}
	for _, name := range slices.Sorted(maps.Keys(n.EnvVars)) {
		switch value, match := n.EnvVars[name], placeholder.FindStringSubmatch(n.EnvVars[name]); {
		case match == nil:
			r.Env[name] = value
		case match[0] == value:
			r.Secrets = append(r.Secrets, api.SecretBinding{Secret: match[1], Env: name})
		default:
			return r, unsupported("a secret within a longer variable", "give the placeholder a variable of its own")
		}
	}
	return r, nil
}

func (n newSandbox) lifecycle(defaultTimeout int64) (l api.Lifecycle, err error) {
	switch l.AutoResume = n.AutoResume.Enabled; {
	case isFalse(n.AutoPauseMemory) && (!n.AutoPause || l.AutoResume):
		return l, invalid("autoPauseMemory can be false only with autoPause, and without autoResume")
	case isFalse(n.AutoPauseMemory):
		l.OnTimeout = api.OnTimeoutPauseDisk
	case n.AutoPause:
		l.OnTimeout = api.OnTimeoutPause
	}
	if n.PausedRetentionSeconds != nil {
		if l.RetentionSeconds, err = toRetention(n.PausedRetentionSeconds); err != nil {
			return l, err
		}
	}
	l.TimeoutSeconds, err = toTimeout(n.Timeout, defaultTimeout)
	return l, err
}

type iam struct {
	Tokens map[string]struct{ Audience, TokenType string }
}

func (i iam) tokens() (tokens []api.IdentityToken, _ error) {
	const most, only = 5, "JWT-SVID"
	for _, name := range slices.Sorted(maps.Keys(i.Tokens)) {
		if i.Tokens[name].TokenType != only || len(i.Tokens) > most {
			return nil, invalid("iam has at most %d tokens, each of the type %s", most, only)
		}
		tokens = append(tokens, api.IdentityToken{Name: name, Audience: i.Tokens[name].Audience, SPIFFE: true})
	}
	return tokens, nil
}

func isFalse(b *bool) bool { return b != nil && !*b }

// toTimeout refuses zero, which to /v1 means for ever.
func toTimeout(asked *int64, absent int64) (int64, error) {
	if asked == nil {
		return absent, nil
	}
	if *asked <= 0 {
		return 0, invalid("a timeout is at least one second")
	}
	return *asked, nil
}

// toRetention takes null for a sandbox that is never deleted unasked.
func toRetention(asked json.RawMessage) (int64, error) {
	var seconds *int64
	if err := json.Unmarshal(asked, &seconds); err != nil || seconds != nil && *seconds <= 0 {
		return 0, invalid("pausedRetentionSeconds is a whole number above zero, or null to keep the sandbox until it is killed")
	}
	if seconds == nil {
		return api.KeepForever, nil
	}
	return *seconds, nil
}

func toSize(cpus int, memoryMB int64) (api.Size, error) {
	if memoryMB < 0 || memoryMB > 1<<30 {
		return api.Size{}, invalid("memoryMB: %d is no size of memory", memoryMB)
	}
	return api.Size{CPUs: cpus, MemoryBytes: memoryMB << 20}, nil
}
