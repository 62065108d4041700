package api

import (
	"context"
	"iter"
	"net/http"
	"time"
)

// RequestIDHeader is in every answer of the API. A client may choose the id by sending it:
// up to 64 letters, digits, dots, dashes and underscores.
const RequestIDHeader = "X-Request-Id"

// What AuditEntry.Key holds for a call that an E2B SDK makes to a sandbox, with no key.
const (
	KeySandboxToken = "sandbox-token"
	KeySignedLink   = "signed-link"
)

// AuditEntry is one call to a node's API, or to AgentPort or InterpreterPort of a sandbox.
// It has nothing of the call's body but a file's path.
type AuditEntry struct {
	Time      time.Time  `json:"time,omitzero" doc:"When the call arrived."`
	Request   string     `json:"request,omitempty" doc:"Its X-Request-Id."`
	Tenant    string     `json:"tenant,omitempty" doc:"As which it acted."`
	Key       string     `json:"key,omitempty" doc:"The key's id, or with a port sandbox-token or signed-link; absent if the call was not let in."`
	Principal *Principal `json:"principal,omitempty" doc:"Who has signed on, if the key is from that."`
	Client    string     `json:"client,omitempty" doc:"The address that it came from."`
	Forwarded bool       `json:"forwarded,omitempty" doc:"It came through another node, whose trail has it too unless it has a port."`
	Port      int        `json:"port,omitempty" doc:"49983 or 49999, for an E2B SDK's call to a sandbox."`
	Operation string     `json:"operation,omitempty" doc:"The route's operationId, a name of that kind for a call to a port, or other."`
	Method    string     `json:"method,omitempty"`
	Path      string     `json:"path,omitempty"`
	Volume    string     `json:"volume,omitempty" doc:"The one that the call was to make."`
	Sandbox   string     `json:"sandbox,omitempty" doc:"The one that it was about, or made."`
	File      string     `json:"file,omitempty" doc:"The path in the sandbox."`
	Status    int        `json:"status,omitempty"`
	Seconds   float64    `json:"seconds,omitempty" doc:"Until the answer began."`
	Omitted   int64      `json:"omitted,omitempty" doc:"How many calls before this one were not let in, and came too fast to be kept."`
	Error     *Error     `json:"error,omitempty" doc:"Alone on the last line, if the rest of the trail could not be read."`
}

// AuditOptions select calls. Zero fields select all.
type AuditOptions struct {
	Tenant    string    `query:"tenant"`
	Key       string    `query:"key" doc:"A key's id."`
	Principal string    `query:"principal" doc:"A subject or a name."`
	Sandbox   string    `query:"sandbox"`
	Request   string    `query:"request"`
	Since     time.Time `query:"since"`
	Until     time.Time `query:"until"`
}

// Audit yields the node's trail of calls, oldest first. It needs an operator's key.
func (c *Client) Audit(ctx context.Context, o AuditOptions) iter.Seq2[AuditEntry, error] {
	query := queryOf(map[string]string{"tenant": o.Tenant, "key": o.Key, "principal": o.Principal, "sandbox": o.Sandbox, "request": o.Request}, map[string]time.Time{"since": o.Since, "until": o.Until})
	return entries(ctx, c, request{method: http.MethodGet, path: []string{"audit"}, query: query}, func(e AuditEntry) *Error { return e.Error })
}
