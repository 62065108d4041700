package ingress

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// The E2B SDKs call the guest agent as one more port. They get only envd's routes: the
// agent's others are the node's.
var (
	agentPort   = strconv.Itoa(api.AgentPort)
	agentRoutes = regexp.MustCompile(`^/(health|files|envs|metrics|(process\.Process|filesystem\.Filesystem)/[A-Za-z]+)$`)
)

// AgentToken derives the token of api.AgentPort from two secrets.
func AgentToken(ports, guest string) string {
	return credential.AgentToken.From(sha256.Sum256([]byte("kiln agent token 1 " + ports + " " + guest)))
}

// A Signature lets a link read or write one file. The SDKs make it from the agent token.
type Signature struct {
	Path      string `json:"path"`
	Operation string `json:"operation"`
	User      string `json:"user"`
	Expiry    string `json:"expiry"`
	Value     string `json:"value"`
}

// IsBy reports whether token made the signature.
func (s Signature) IsBy(token string) bool {
	parts := []string{s.Path, s.Operation, s.User, token}
	if s.Expiry != "" {
		parts = append(parts, s.Expiry)
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, ":")))
	return subtle.ConstantTimeCompare([]byte(s.Value), []byte("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))) == 1
}

var errUnsigned = api.Errorf(api.CodeUnauthorized, "the link's signature is missing or wrong, or its sandbox is gone")

// admitToAgent sets what counts as proof at the agent's port, and finds a signed link's sandbox.
func (s *Server) admitToAgent(r *http.Request, t *target, shown *Proof) error {
	if !agentRoutes.MatchString(r.URL.EscapedPath()) {
		return api.Errorf(api.CodeNotFound, "port %s leads to the guest agent, which has no route %.80q", agentPort, r.URL.Path)
	}
	*shown = Proof{Tokens: r.Header.Values(protocol.TokenHeader)}
	query := r.URL.Query()
	if r.URL.Path == protocol.FilesRoute && query.Has("signature") {
		shown.Signature = Signature{query.Get("path"), "read", query.Get("username"), query.Get("signature_expiration"), query.Get("signature")}
		if r.Method == http.MethodPost {
			shown.Signature.Operation = "write"
		}
		if err := shown.Signature.check(); err != nil {
			return err
		}
	}
	if !t.signed {
		return nil
	}
	if shown.Signature.Value == "" {
		return errUnsigned
	}
	if !s.misses.left() {
		return api.Errorf(api.CodeRateLimited, "this node is sent too many links with wrong signatures; try again, or add the headers %s and %s", e2bSandboxHeader, e2bPortHeader)
	}
	if t.id = s.FindSigner(r.Context(), shown.Signature); t.id == "" {
		s.misses.spend()
		return errUnsigned
	}
	return nil
}

func (s Signature) check() error {
	// A colon in the user would let one link's text be read as another's.
	if len(s.Path)+len(s.User) > 8<<10 || strings.Contains(s.User, ":") {
		return errUnsigned
	}
	if seconds, err := strconv.ParseInt(s.Expiry, 10, 64); s.Expiry != "" && (err != nil || seconds < time.Now().Unix()) {
		return errExpired
	}
	return nil
}

var errExpired = api.Errorf(api.CodeUnauthorized, "signature is already expired") // envd's words

// A missBudget bounds the searches for a signer that find none, since anyone can cause them.
type missBudget struct {
	mu     sync.Mutex
	second int64
	spent  int
}

const missesPerSecond = 20

func (b *missBudget) left() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if now := time.Now().Unix(); now != b.second {
		b.second, b.spent = now, 0
	}
	return b.spent < missesPerSecond
}

func (b *missBudget) spend() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.spent++
}

// refuse answers in the form that the sender reads. The SDKs tell a sandbox that is gone
// from a port that is closed by the words of a 502.
func (t target) refuse(w http.ResponseWriter, p *api.Error) {
	t.call.answered(p.Status)
	if !t.sdk {
		refuse(w, p)
		return
	}
	status, answer := p.Status, map[string]any{"message": p.Detail}
	reword := func(message string) {
		status, answer = http.StatusBadGateway, map[string]any{"message": message, "sandboxId": t.id, "detail": p.Detail}
	}
	switch p.Code {
	case api.CodeUnauthorized, api.CodeSandboxNotFound, api.CodeSandboxPaused:
		if !t.signed || p.Code != api.CodeUnauthorized {
			reword("The sandbox was not found")
		}
	case api.CodeSandboxFailed:
		reword("The sandbox was not found: " + p.Detail) // the SDKs show only the message
	case api.CodePortClosed:
		reword("The sandbox is running but port is not open")
	}
	answer["code"] = status
	markAsOwn(w.Header(), p, "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(answer)
}
