package e2e

import (
	"archive/tar"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

// asSDK makes a request as an SDK would, with headers given as name, value.
func (n *testNode) asSDK(t testing.TB, route, body string, headers ...string) (status int, answer map[string]any) {
	t.Helper()
	method, target, _ := strings.Cut(route, " ")
	request := must(http.NewRequestWithContext(t.Context(), method, n.url+strings.TrimPrefix(target, n.url), strings.NewReader(body)))(t)
	for ; len(headers) > 0; headers = headers[2:] {
		request.Header.Set(headers[0], headers[1])
	}
	response, err := http.DefaultClient.Do(request)
	check(t, err)
	defer response.Body.Close()
	text := must(io.ReadAll(response.Body))(t)
	if json.Unmarshal(text, &answer) != nil {
		answer = map[string]any{"text": string(text)}
	}
	return response.StatusCode, answer
}

func TestTheE2BRoutesKeepToKeysAndTokens(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	expect := func(want int, route, body string, headers ...string) map[string]any {
		t.Helper()
		status, answer := n.asSDK(t, route, body, headers...)
		if status != want {
			t.Errorf("%s %s gave %d, want %d: %v", route, body, status, want, answer)
		}
		return answer
	}
	const key = "X-API-KEY"
	made := expect(201, "POST /sandboxes", `{"templateID": "busybox", "timeout": 3600, "newer": {"option": false}}`, key, n.key)
	b := n.own(t, api.Sandbox{ID: made["sandboxID"].(string)})
	wantText(t, fmt.Sprint(expect(400, "POST /v2/sandboxes", `{"templateID": "busybox", "network": {"newer": 1}}`, key, n.key)), `"newer"`)
	for _, body := range []string{`{"timeout": 0}`, `{"timeout": "1"}`, `[`, `{"autoPauseMemory": false}`, `{"memoryMB": -1}`} {
		expect(400, "POST /v2/sandboxes", body, key, n.key)
	}

	must(n.CreateTenant(t.Context(), api.CreateTenantRequest{Name: "e2b-stranger"}))(t)
	t.Cleanup(func() { _ = n.DeleteTenant(context.Background(), "e2b-stranger") })
	stranger := must(n.AsTenant("e2b-stranger").CreateKey(t.Context(), api.CreateKeyRequest{}))(t).Secret
	reader := must(n.CreateKey(t.Context(), api.CreateKeyRequest{Scope: api.ScopeReadOnly}))(t).Secret
	for _, route := range []string{"POST %s/connect", "POST %s/pause", "POST %s/fork", "POST %s/snapshots", "PUT %s/network", "POST %s/timeout", "GET %s/metrics", "DELETE %s"} {
		route, body := fmt.Sprintf(route, "/sandboxes/"+b.ID), "{}"
		if strings.HasSuffix(route, "/timeout") {
			body = `{"timeout": 3600}`
		}
		expect(401, route, body)
		expect(404, route, body, key, stranger)
		expect(403, route, body, key, reader)
	}
	expect(403, "POST /v3/templates", `{"name": "x"}`, key, reader)
	if seen := fmt.Sprint(expect(200, "GET /sandboxes/"+b.ID, "", key, reader)); strings.Contains(seen, "Token") {
		t.Errorf("a key that only reads is shown %s", seen)
	}

	// The ports are public, and the agent's is not among them.
	agent := func(want int, token any) {
		t.Helper()
		expect(want, "GET /envs", "", "E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", fmt.Sprint(token))
	}
	agent(200, made["envdAccessToken"])
	for _, token := range []any{"", made["trafficAccessToken"], n.key} {
		agent(502, token)
	}
	wantError(t, failure(n.UpdateSandbox(t.Context(), b.ID, api.UpdateRequest{Access: api.Access{Ingress: &api.Ingress{PublicPorts: []int{api.AgentPort}}}})), api.CodeInvalidRequest)
	rotated := must(n.Ingress(t.Context(), b.ID, api.IngressRequest{Rotate: true}))(t)
	agent(502, made["envdAccessToken"])
	agent(200, rotated.AgentToken)

	t.Run("a build from an image, and its upload", func(t *testing.T) {
		hash := strings.Repeat("ab", 32)
		build := "/templates/from-image/builds/" + expect(202, "POST /v3/templates", `{"name": "from-image"}`, key, n.key)["buildID"].(string)
		link := expect(201, "GET /templates/from-image/files/"+hash, "", key, n.key)["url"].(string)
		expect(403, "PUT "+link+"x", "")
		expect(200, "PUT "+link, tarOf(t, "../../note", "copied"))
		expect(200, "PUT "+link, tarOf(t, "note", "a used link changes nothing"))
		equal(t, "another tenant's view of the upload", expect(201, "GET /templates/from-image/files/"+hash, "", key, stranger)["present"], false)
		expect(404, "GET "+build+"/status", "", key, stranger)

		layer := append(vmmtest.BusyboxLayer(t), testimage.File("etc/passwd", "root:x:0:0::/root:/bin/sh\n"), testimage.File("etc/group", "root:x:0:\n"), testimage.Dir("home"))
		image := testimage.New(layer).Push(t, testimage.MemoryRegistry(t, nil), "plain:v1")
		expect(202, "POST /v2"+build, fmt.Sprintf(`{"fromImage": %q, "steps": [{"type": "COPY", "args": ["note", "/srv/"], "filesHash": %q}]}`, image, hash), key, n.key)
		var last map[string]any
		eventually(t, func() error {
			if last = expect(200, "GET "+build+"/status", "", key, n.key); last["status"] == "building" || last["status"] == "waiting" {
				return fmt.Errorf("%v", last)
			}
			return nil
		})
		if last["status"] != "ready" {
			t.Fatal(last)
		}
		n.create(t, api.CreateRequest{Template: "from-image"}).expect("id -un; stat -c %U /srv/note; cat /srv/note", "user\nuser\ncopied")
		expect(204, "DELETE /templates/from-image", "", key, n.key)
	})
}

func tarOf(t testing.TB, name, content string) string {
	var archive strings.Builder
	w := tar.NewWriter(&archive)
	check(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))}))
	must(io.WriteString(w, content))(t)
	check(t, w.Close())
	return archive.String()
}
