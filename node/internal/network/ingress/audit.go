package ingress

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/node/internal/observe/requestid"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

const fileService = "/filesystem.Filesystem/"

// operations names the SDKs' calls, by their port and route, as /v1 names those that do the same.
var operations = map[int]map[string]string{
	api.AgentPort: {
		"POST /process.Process/Start":       "start-process",
		"POST /process.Process/Connect":     "read-output",
		"POST /process.Process/List":        "list-processes",
		"POST /process.Process/SendInput":   "write-input",
		"POST /process.Process/StreamInput": "write-input",
		"POST /process.Process/CloseStdin":  "write-input",
		"POST /process.Process/SendSignal":  "signal-process",
		"POST /process.Process/Update":      "resize-terminal",

		"GET /files":   "read-file",
		"POST /files":  "write-file",
		"GET /envs":    "read-env",
		"GET /metrics": "get-load",
		"GET /health":  "check-health",

		"POST " + fileService + "Stat":             "stat-file",
		"POST " + fileService + "ListDir":          "list-files",
		"POST " + fileService + "Remove":           "remove-file",
		"POST " + fileService + "MakeDir":          "make-folder",
		"POST " + fileService + "Move":             "move-file",
		"POST " + fileService + "WatchDir":         "watch-files",
		"POST " + fileService + "CreateWatcher":    "watch-files",
		"POST " + fileService + "GetWatcherEvents": "poll-watch",
		"POST " + fileService + "RemoveWatcher":    "end-watch",
	},
	api.InterpreterPort: {"POST /execute": "run-code"},
}

// An sdkCall is a request to one of the SDKs' two ports, until it is in the audit trail.
// Its methods do nothing if it is nil, as it is for any other port.
type sdkCall struct {
	record func(ctx context.Context, entry api.AuditEntry, looks bool)
	ctx    context.Context
	entry  api.AuditEntry
	header http.Header
	body   *head // nil unless it names the file
}

// beginCall gives r a request id, and a body that is overheard.
func (s *Server) beginCall(w http.ResponseWriter, r *http.Request, t target) (*sdkCall, *http.Request) {
	port, _ := ParsePort(t.port)
	if operations[port] == nil {
		return nil, r
	}
	r = requestid.Assign(w, r)
	c := &sdkCall{record: s.Audit, ctx: r.Context(), header: r.Header, entry: api.AuditEntry{
		Time: time.Now(), Request: requestid.Of(r.Context()), Client: r.RemoteAddr, Port: port,
		Operation: cmp.Or(operations[port][r.Method+" "+r.URL.Path], "other"), Method: fmt.Sprintf("%.16s", r.Method), Path: printable(r.URL.Path),
	}}
	if ids.Valid(t.id) {
		c.entry.Sandbox = t.id
	}
	if port != api.AgentPort {
		return c, r
	}
	if r.URL.Path == protocol.FilesRoute {
		c.entry.File = printable(r.URL.Query().Get("path"))
	}
	if c.entry.File == "" && slices.Contains([]string{"write-file", "stat-file", "list-files", "remove-file", "make-folder", "move-file", "watch-files"}, c.entry.Operation) {
		c.body = &head{ReadCloser: r.Body}
		r.Body = c.body
	}
	return c, r
}

func printable(text string) string {
	return fmt.Sprintf("%.256s", credential.Any.ReplaceAllString(text, "KEY"))
}

// admitted notes that this node has let the call in.
func (c *sdkCall) admitted(tenant, id string, proof Proof) {
	if c == nil {
		return
	}
	if c.entry.Tenant, c.entry.Sandbox, c.entry.Key = tenant, id, api.KeySandboxToken; proof.Signature.Value != "" && len(proof.Tokens) == 0 {
		c.entry.Key = api.KeySignedLink
	}
}

// answered records the call as the answer of this node, or of its guest, begins. An answer
// that another node has given is in that one's trail.
func (c *sdkCall) answered(status int) {
	if c == nil || c.entry.Status != 0 {
		return
	}
	e := &c.entry
	e.Time, e.Status, e.Seconds = e.Time.UTC(), status, time.Since(e.Time).Round(time.Microsecond).Seconds()
	if c.body != nil {
		e.File = printable(fileIn(c.body.bytes(), c.header.Get("Content-Type")))
	}
	// Clients poll these two, which tell nothing that an earlier call has not asked for.
	c.record(c.ctx, *e, e.Operation == "check-health" || e.Operation == "poll-watch")
}

// fileIn finds the path in the start of a form or of a file service's request, or returns "".
func fileIn(body []byte, contentType string) string {
	kind, parameters, _ := mime.ParseMediaType(contentType)
	if kind == "multipart/form-data" {
		part, err := multipart.NewReader(bytes.NewReader(body), parameters["boundary"]).NextRawPart()
		if err != nil {
			return ""
		}
		_, parameters, _ = mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		return parameters["filename"]
	}
	const envelope = 5 // bytes before each message of a stream
	if strings.HasPrefix(kind, "application/connect+") || strings.HasPrefix(kind, "application/grpc") {
		body = body[min(envelope, len(body)):]
	}
	switch {
	case kind == "application/octet-stream":
		return ""
	case strings.HasSuffix(kind, "json"):
		var request struct{ Path, Source string }
		_ = json.Unmarshal(body, &request)
		return cmp.Or(request.Path, request.Source)
	}
	var request filesystem.StatRequest // each of the requests has its path in field 1
	_ = proto.Unmarshal(body, &request)
	return request.Path
}

// A head keeps the start of a body, which the transport reads on a goroutine of its own.
type head struct {
	io.ReadCloser
	mu   sync.Mutex
	kept []byte
}

const maxHead = 16 << 10

func (h *head) Read(p []byte) (int, error) {
	n, err := h.ReadCloser.Read(p)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.kept = append(h.kept, p[:min(n, maxHead-len(h.kept))]...)
	return n, err
}

func (h *head) bytes() []byte {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.kept
}
