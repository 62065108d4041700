package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// A reply is an answer as it came.
type reply struct {
	status           int
	body, retryAfter string
}

// ask makes a request by hand. headers are names and values in turn.
func (n *testNode) ask(t testing.TB, key, method, path, body string, headers ...string) reply {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	request := must(http.NewRequestWithContext(ctx, method, n.url+path, strings.NewReader(body)))(t)
	request.Header.Set("Content-Type", "application/json")
	if key != "" {
		request.Header.Set("Authorization", "Bearer "+key)
	}
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := http.DefaultClient.Do(request)
	check(t, err)
	defer response.Body.Close()
	return reply{response.StatusCode, string(must(io.ReadAll(response.Body))(t)), response.Header.Get("Retry-After")}
}

// An operation is a route as the OpenAPI document has it.
type operation struct {
	ID         string    `json:"operationId"`
	Scope      api.Scope `json:"x-kiln-scope"`
	Parameters []struct {
		Name, In string
		Required bool
	}
	RequestBody struct {
		Content map[string]struct{ Schema schema }
	}
	method, path string
}

func (n *testNode) operations(t testing.TB) (all []operation) {
	var document struct {
		Paths map[string]map[string]operation
	}
	check(t, json.Unmarshal([]byte(n.ask(t, "", http.MethodGet, "/openapi.json", "").body), &document))
	for path, methods := range document.Paths {
		for method, op := range methods {
			op.method, op.path = strings.ToUpper(method), path
			all = append(all, op)
		}
	}
	return all
}

// objects names one object of each kind, by the path segment that comes before it.
type objects map[string]string

// idleHook is a webhook that is never called, on a node that has opensIdleHook.
var idleHook = api.CreateWebhookRequest{URL: "http://127.0.0.1:1/", Disabled: true}

const opensIdleHook = "[egress]\nallow = ['127.0.0.1:1']\nopen = ['127.0.0.1:1']\n"

var pathParameter = regexp.MustCompile(`([a-z]+)/\{[a-z]+\}`)

// request fills in a route so that it passes validation and reaches its objects.
func (o objects) request(t testing.TB, op operation) (path, body string) {
	path = pathParameter.ReplaceAllStringFunc(op.path, func(segments string) string {
		kind, _, _ := strings.Cut(segments, "/")
		if kind == "tags" {
			return "tags/stable"
		}
		if o[kind] == "" {
			t.Fatalf("%s needs one of %q; make one in this test", op.ID, kind)
		}
		return kind + "/" + o[kind]
	}) + "?"
	for _, p := range op.Parameters {
		if value := map[string]string{"path": "/kept", "port": "80", "destination": "203.0.113.1", "sandbox": o["sandboxes"]}[p.Name]; p.In == "query" && value != "" {
			path += p.Name + "=" + value + "&"
		}
	}
	checkpoint := fmt.Sprintf(`"checkpoint":{"sandbox":%q,"checkpoint":%q}`, o["sandboxes"], o["checkpoints"])
	body, special := map[string]string{
		"create-sandbox":    "{" + checkpoint + "}",
		"build-template":    `{"name":"copy",` + checkpoint + "}",
		"push-template":     `{"reference":"registry.invalid/copy"}`,
		"roll-back-sandbox": `{"checkpoint":"latest"}`,
		"exec":              `{"shell":"rm /kept"}`,
		"exec-stream":       `{"shell":"rm /kept"}`,
		"start-process":     `{"shell":"rm /kept"}`,
		"signal-process":    `{"signal":"KILL"}`,
		"resize-terminal":   `{"cols":1,"rows":1}`,
		"set-secret":        `{"value":"another value"}`,
		"create-tenant":     `{"name":"extra"}`,
		"fork-volume":       `{"name":"copy"}`,
		"create-webhook":    `{"url":"http://127.0.0.1:1/","disabled":true}`,
		"update-tenant":     `{"suspended":true}`,
	}[op.ID]
	if !special && op.method != http.MethodGet && op.method != http.MethodDelete {
		body = "{}"
	}
	return path, body
}

// everyRouteKeepsTenantsApart takes its routes from the node, so that it covers those
// that are added later.
func everyRouteKeepsTenantsApart(t *testing.T, n *testNode) {
	ctx := t.Context()
	owner, stranger := n.customer(t, "the-owner", api.Quota{}), n.customer(t, "stranger", api.Quota{})
	reader, revoked := owner.withKey(t, api.ScopeReadOnly), owner.withKey(t, api.ScopeTenant)
	check(t, owner.RevokeKey(ctx, revoked.keyID))
	cursor := must(stranger.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor

	must(owner.SetSecret(ctx, "OWNED_SECRET", api.SecretRequest{Value: "a long value", Hosts: []string{"a.test"}}))(t)
	b := owner.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}, Secrets: []api.SecretBinding{{Secret: "OWNED_SECRET"}}})
	b.sh("echo intact >/kept")
	token := must(owner.Ingress(ctx, b.ID, api.IngressRequest{}))(t).Token
	owned := objects{
		"sandboxes": b.ID, "processes": b.start(api.ExecRequest{Shell: "sleep 9999"}).ID, "checkpoints": b.checkpoint(api.CheckpointRequest{}).ID,
		"templates": "owned-template", "secrets": "OWNED_SECRET", "keys": owner.keyID, "tenants": owner.name, "volumes": "owned-volume",
	}
	must(owner.CreateVolume(ctx, api.VolumeRequest{Name: owned["volumes"]}))(t)
	must(owner.BuildTemplate(ctx, api.BuildRequest{Name: owned["templates"], Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: api.LatestCheckpoint}}, nil, nil))(t)
	wantError(t, failure(owner.BuildTemplate(ctx, api.BuildRequest{Name: "of-no-image"}, nil, nil)), api.CodeInvalidRequest)
	owned["logs"] = must(owner.Activity(ctx))(t).Builds[0].ID
	owned["webhooks"] = must(owner.CreateWebhook(ctx, idleHook))(t).ID
	absent := objects{}
	var disguise []string
	for kind, name := range owned {
		absent[kind] = name[:len(name)-4] + "0000"
		disguise = append(disguise, absent[kind], name)
	}

	operations := n.operations(t)
	walk := func(op operation) {
		path, body := owned.request(t, op)
		want := func(who string, got reply, status int) {
			if got.status != status {
				t.Errorf("%s with %s: %+v, want %d", op.ID, who, got, status)
			}
		}
		want("no key", n.ask(t, "", op.method, path, body), http.StatusUnauthorized)
		want("a revoked key", n.ask(t, revoked.key, op.method, path, body), http.StatusUnauthorized)
		want("a stranger acting as the owner", n.ask(t, stranger.key, op.method, path, body, api.TenantHeader, owner.name), http.StatusForbidden)

		read := n.ask(t, reader.key, op.method, path, body)
		if op.method == http.MethodGet && op.Scope == api.ScopeReadOnly {
			want("a read-only key", read, http.StatusOK)
		} else {
			want("a read-only key", read, http.StatusForbidden)
		}
		for _, secret := range []string{token, owner.key, "a long value", "intact"} {
			if strings.Contains(read.body, secret) {
				t.Errorf("%s shows a read-only key %q", op.ID, secret)
			}
		}

		foreign := n.ask(t, stranger.key, op.method, path, body)
		switch {
		case op.ID == "set-secret": // it makes the stranger one of its own
			wantText(t, foreign.body, `"version":1`, `"hosts":[]`)
			check(t, stranger.DeleteSecret(ctx, owned["secrets"]))
			return
		case op.Scope == api.ScopeOperator:
			want("a tenant's key", foreign, http.StatusForbidden)
		case strings.Contains(op.path, "{") || strings.Contains(body, b.ID) || op.ID == "check-egress":
			want("a stranger's key", foreign, http.StatusNotFound)
		}
		// Usage is left out because its answer has the time.
		if absentPath, absentBody := absent.request(t, op); absentPath+absentBody != path+body && op.ID != "get-usage" {
			other := n.ask(t, stranger.key, op.method, absentPath, absentBody)
			other.body = strings.NewReplacer(disguise...).Replace(other.body)
			equal(t, op.ID+"'s answer for another tenant's object", foreign, other)
		}
		for _, name := range owned {
			if foreign.status < 400 && strings.Contains(foreign.body, name) {
				t.Errorf("%s shows a stranger %q", op.ID, name)
			}
		}
	}
	for _, state := range []api.State{api.StateRunning, api.StatePaused} {
		if state == api.StatePaused {
			b.pause(api.PauseRequest{})
		}
		for _, op := range operations {
			if strings.HasPrefix(op.path, "/v1/") {
				walk(op)
			}
		}
		equal(t, "the state after the walk", b.get().State, state)
	}
	t.Logf("walked %d routes", len(operations))

	// Objects that a request's body or query names are as absent as those in its path.
	wantError(t, failure(stranger.CreateSandbox(ctx, api.CreateRequest{Template: owned["templates"]})), api.CodeTemplateNotFound)
	wantError(t, failure(stranger.CreateSandbox(ctx, api.CreateRequest{Template: busybox, Secrets: b.Secrets})), api.CodeSecretNotFound)
	wantError(t, failure(stranger.Usage(ctx, api.UsageOptions{AllTenants: true})), api.CodeForbidden)
	wantError(t, failure(stranger.CreateKey(ctx, api.CreateKeyRequest{Scope: api.ScopeOperator})), api.CodeForbidden)
	equal(t, "a stranger's usage", must(stranger.Usage(ctx, api.UsageOptions{Sandbox: b.ID}))(t).Total, api.Amounts{})
	for event, err := range stranger.Events(ctx, cursor, false) {
		t.Errorf("a stranger reads %+v, %v", event, err)
	}
	seen := must(stranger.Node(ctx))(t)
	if seen.Capacity != (api.Capacity{}) || seen.Sandboxes[api.StatePaused] != 0 || must(owner.Node(ctx))(t).Sandboxes[api.StatePaused] != 1 {
		t.Errorf("a stranger sees the node as %+v", seen)
	}

	// The objects were there all along, and are untouched.
	b.expect("cat /kept", "intact")
	for _, op := range operations {
		if path, _ := owned.request(t, op); op.method == http.MethodGet && strings.HasSuffix(op.path, "}") {
			equal(t, "the owner's answer from "+op.ID, n.ask(t, owner.key, op.method, path, "").status, http.StatusOK)
		}
	}
	equal(t, "the secret's version", must(owner.GetSecret(ctx, "OWNED_SECRET"))(t).Version, 1)
	equal(t, "the checkpoints", len(must(owner.ListCheckpoints(ctx, b.ID))(t)), 1)
}
