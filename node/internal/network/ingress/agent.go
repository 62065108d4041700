package ingress

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/json"
	"hash"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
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
func (s Signature) IsBy(token string) bool { return s.Verifier()(token) }

// Verifier returns IsBy for many tokens, at a cost for each that a long path does not raise.
func (s Signature) Verifier() func(token string) bool {
	start := sha256.New().(hash.Cloner)
	_, _ = io.WriteString(start, s.Path+":"+s.Operation+":"+s.User+":")
	return func(token string) bool {
		if s.Expiry != "" {
			token += ":" + s.Expiry
		}
		whole, err := start.Clone()
		if err != nil {
			return false
		}
		_, _ = io.WriteString(whole, token)
		return subtle.ConstantTimeCompare([]byte(s.Value), []byte("v1_"+base64.RawStdEncoding.EncodeToString(whole.Sum(nil)))) == 1
	}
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
	if t.id = s.FindSigner(r.Context(), inbound.ClientOf(r.RemoteAddr), shown.Signature); t.id == "" {
		return errUnsigned
	}
	return nil
}

func (s Signature) check() error {
	// A colon in the user would let one link's text be read as another's.
	if len(s.Path)+len(s.User) > 8<<10 || len(s.Expiry)+len(s.Value) > 128 || strings.Contains(s.User, ":") {
		return errUnsigned
	}
	if seconds, err := strconv.ParseInt(s.Expiry, 10, 64); s.Expiry != "" && (err != nil || seconds < time.Now().Unix()) {
		return errExpired
	}
	return nil
}

var errExpired = api.Errorf(api.CodeUnauthorized, "signature is already expired") // envd's words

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
	case api.CodeUnauthorized, api.CodeSandboxNotFound:
		if !t.signed || p.Code != api.CodeUnauthorized {
			reword("The sandbox was not found")
		}
	case api.CodeSandboxPaused:
		reword("The sandbox is paused, and so was not found among the running; Sandbox.connect resumes it, as any call does if its lifecycle has auto_resume")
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
