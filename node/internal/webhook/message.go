package webhook

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/sandbox/expiry"
	"github.com/kilnvm/kiln/node/internal/state"
)

// secretPrefix marks a secret in the form of Standard Webhooks.
const secretPrefix = "whsec_"

func newSecret() string {
	key := make([]byte, 32)
	rand.Read(key)
	return secretPrefix + base64.StdEncoding.EncodeToString(key)
}

func signingKey(secret string) ([]byte, error) {
	if encoded, ok := strings.CutPrefix(secret, secretPrefix); ok {
		return base64.RawStdEncoding.DecodeString(strings.TrimRight(encoded, "="))
	}
	return []byte(secret), nil
}

// headersOf signs a body twice: by Standard Webhooks, and as E2B does, which is no HMAC and
// covers no time.
func headersOf(w *state.Webhook, a api.WebhookAttempt, body []byte) http.Header {
	key, _ := signingKey(w.Secret) // which has been checked
	mac, timestamp := hmac.New(sha256.New, key), strconv.FormatInt(a.Time.Unix(), 10)
	_, _ = fmt.Fprintf(mac, "%s.%s.%s", a.Event, timestamp, body)
	sum := sha256.Sum256(append([]byte(w.Secret), body...))
	return http.Header{
		"Content-Type": {"application/json"}, "User-Agent": {"kiln"},
		"Webhook-Id": {a.Event}, "Webhook-Timestamp": {timestamp}, "Webhook-Signature": {"v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil))},
		"E2b-Webhook-Id": {w.ID}, "E2b-Delivery-Id": {a.ID}, "E2b-Signature-Version": {"v1"}, "E2b-Signature": {base64.RawStdEncoding.EncodeToString(sum[:])},
	}
}

func bodyOf(w *state.Webhook, e api.WebhookEvent) []byte {
	var value any = e
	if w.Format == api.WebhookFormatE2B {
		value = asE2B(e)
	}
	body, _ := json.Marshal(value) // it has been JSON before
	return body
}

// The events that E2B has, with its present and its older word for each.
var (
	e2bEvents = []string{api.EventCreated, api.EventUpdated, api.EventPaused, api.EventResumed, api.EventCheckpointCreated, api.EventDeleted}
	e2bTypes  = []string{"created", "updated", "paused", "resumed", "checkpointed", "killed"}
	e2bLabels = []string{"create", "update", "pause", "resume", "checkpoint", "kill"}
)

const e2bPrefix = "sandbox.lifecycle."

// ToE2B returns E2B's name for a type of event. One that it lacks stays as it is.
func ToE2B(eventType string) string {
	if i := slices.Index(e2bEvents, eventType); i >= 0 {
		return e2bPrefix + e2bTypes[i]
	}
	return eventType
}

// FromE2B undoes ToE2B.
func FromE2B(name string) (eventType string, _ error) {
	if word, ok := strings.CutPrefix(name, e2bPrefix); ok && slices.Contains(e2bTypes, word) {
		return e2bEvents[slices.Index(e2bTypes, word)], nil
	}
	return "", invalid("%.80q is no type of event; write %s and one of %s", name, e2bPrefix, strings.Join(e2bTypes, ", "))
}

func asE2B(e api.WebhookEvent) map[string]any {
	d := e.Data
	data := map[string]any{"sandbox_metadata": d.Labels}
	if d.Labels == nil {
		data["sandbox_metadata"] = struct{}{}
	}
	// Each run is reported once, so that their sum is a bill.
	if e.Type == api.EventPaused || e.Type == api.EventDeleted && d.Was != api.StatePaused {
		data["execution"] = map[string]any{
			"started_at": d.StartedAt, "vcpu_count": d.CPUs, "memory_mb": d.MemoryBytes >> 20, "execution_time": max(d.EndedAt.Sub(d.StartedAt).Milliseconds(), 0),
		}
	}
	if e.Type == api.EventUpdated && !d.ExpiresAt.IsZero() {
		data["set_timeout"] = d.ExpiresAt
	}
	if e.Type == api.EventDeleted {
		data["kill_reason"] = killReason(d.Reason)
	}
	return map[string]any{
		"id": e.ID, "version": "v2", "type": ToE2B(e.Type), "timestamp": e.Timestamp, "event_data": data,
		"event_category": "lifecycle", "event_label": e2bLabels[slices.Index(e2bEvents, e.Type)],
		"sandbox_id": d.Sandbox, "sandbox_execution_id": d.Execution, "sandbox_template_id": d.Template, "sandbox_build_id": d.BuildID, "sandbox_team_id": d.Tenant,
	}
}

func killReason(reason string) string {
	switch reason {
	case "":
		return "request"
	case expiry.TimedOut, expiry.RetentionEnded:
		return "timeout"
	}
	return "unknown"
}
