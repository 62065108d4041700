package e2e

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// Each step calls both the sandbox's node and the other one.
func TestFleetUploadsAuditsAndSnapshots(t *testing.T) {
	f := newFleet(t, "", "")
	f.start(t)
	f.a.bakeBusybox(t)
	t.Run("an upload that is cut leaves the old file", func(t *testing.T) { cutUploadsLeaveTheOldFile(t, f) })
	t.Run("an SDK's call is audited once", func(t *testing.T) { sdkCallsAreAuditedOnce(t, f) })
	t.Run("a template keeps its checkpoint's policy", func(t *testing.T) { aTemplateKeepsItsPolicy(t, f) })
}

func (b box) agentHeaders() []string {
	grant := must(b.node.Ingress(b.t.Context(), b.ID, api.IngressRequest{}))(b.t)
	return []string{"E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", grant.AgentToken}
}

func cutUploadsLeaveTheOldFile(t *testing.T, f *testFleet) {
	b := f.a.create(t, api.CreateRequest{Placement: f.a.labelled()})
	b.sh("printf old >/file")
	content, withKey := strings.Repeat("n", 1<<20), []string{"Authorization", "Bearer " + f.a.key}
	awaitSpooled := func(count string) {
		eventually(t, func() error {
			if open := b.sh("ls -l /proc/1/fd | grep -c '/#' || true"); open != count {
				return fmt.Errorf("the agent has %s uploads, not %s", open, count)
			}
			return nil
		})
	}
	for _, upload := range []struct {
		method, target, body string
		headers              []string
	}{
		{http.MethodPut, "/v1/sandboxes/" + b.ID + "/files?path=/file", content, withKey},
		{http.MethodPut, "/v1/sandboxes/" + b.ID + "/files/archive?path=/", tarOf(t, "file", content), withKey},
		{http.MethodPost, "/files?path=/file", content, b.agentHeaders()},
	} {
		for _, m := range f.members {
			for _, length := range []int{-1, len(upload.body)} {
				body, sender := io.Pipe()
				request := must(http.NewRequestWithContext(t.Context(), upload.method, m.url+upload.target, body))(t)
				request.ContentLength, request.Header["Content-Type"] = int64(length), []string{"application/octet-stream"}
				for i := 0; i < len(upload.headers); i += 2 {
					request.Header.Set(upload.headers[i], upload.headers[i+1])
				}
				go func() {
					if response, err := http.DefaultClient.Do(request); err == nil {
						response.Body.Close()
					}
				}()
				must(io.WriteString(sender, upload.body[:len(upload.body)/2]))(t)
				awaitSpooled("1")
				sender.CloseWithError(errors.New("the client has died"))
				awaitSpooled("0")
				equal(t, fmt.Sprint(upload.target, " through ", m.name, " with the length ", length), b.sh("head -c 9 /file; ls -a / | grep kiln- || true"), "old")
			}
		}
	}
	check(t, f.b.WriteFile(t.Context(), b.ID, "/file", strings.NewReader(content)))
	b.expect("wc -c </file", "1048576")
	check(t, f.b.WriteFile(t.Context(), b.ID, "/proc/sys/vm/swappiness", strings.NewReader("7")))
	b.expect("cat /proc/sys/vm/swappiness", "7")
}

func sdkCallsAreAuditedOnce(t *testing.T, f *testFleet) {
	b := f.a.create(t, api.CreateRequest{Placement: f.a.labelled()})
	headers := append(b.agentHeaders(), "Content-Type", "application/json")
	for _, m := range f.members {
		status, _ := m.asSDK(t, "POST /filesystem.Filesystem/MakeDir", `{"path": "/through-`+m.name+`"}`, headers...)
		equal(t, "the status", status, http.StatusOK)
	}
	var trail []string
	for _, m := range f.members {
		for e, err := range m.Audit(t.Context(), api.AuditOptions{Sandbox: b.ID}) {
			if check(t, err); e.Port != 0 {
				trail = append(trail, fmt.Sprintf("%s: %s %s %s %s %t", m.name, e.Tenant, e.Key, e.Operation, e.File, e.Forwarded))
			}
		}
	}
	equal(t, "the trails", strings.Join(trail, "; "), "a: default sandbox-token make-folder /through-a false; a: default sandbox-token make-folder /through-b true")
	wantText(t, f.a.cli(t, "audit", "--key", api.KeySandboxToken), b.ID, "/through-b")
}

func aTemplateKeepsItsPolicy(t *testing.T, f *testFleet) {
	ctx, key := t.Context(), []string{"X-API-KEY", f.a.key}
	must(f.a.SetSecret(ctx, "TOKEN", api.SecretRequest{Value: "a long value", Hosts: []string{"a.test"}}))(t)
	confined := api.Access{Egress: &api.EgressPolicy{Allow: []string{"a.test"}}}
	b := f.a.create(t, api.CreateRequest{Placement: f.a.labelled(), Secrets: boundToken, Access: confined})
	status, answer := f.b.asSDK(t, "POST /sandboxes/"+b.ID+"/snapshots", `{"name": "saved"}`, key...)
	equal(t, fmt.Sprint("the snapshot's status, with ", answer), status, http.StatusCreated)

	reaches := func(b box) (hosts string) {
		equal(t, "the secrets", fmt.Sprint(b.get().Secrets), "[{TOKEN TOKEN}]")
		for _, host := range []string{"a.test", "b.test"} {
			f.resolve(host, "203.0.113.9")
			if must(f.a.CheckEgress(ctx, b.ID, host))(t).Allowed {
				hosts += host
			}
		}
		return hosts
	}
	equal(t, "on the other node", reaches(f.a.create(t, api.CreateRequest{Template: "saved", Placement: f.b.labelled()})), "a.test")
	equal(t, "with a policy of its own", reaches(f.a.own(t, api.Sandbox{ID: f.a.cli(t, "create", "saved", "--allow", "b.test")})), "b.test")
	denyOnly := api.Access{Egress: &api.EgressPolicy{Deny: []string{"c.test"}}}
	wantError(t, failure(f.a.CreateSandbox(ctx, api.CreateRequest{Template: "saved", Access: denyOnly})), api.CodeInvalidRequest, "state a mode")

	// The SDKs send allow_internet_access whether or not their caller has.
	_, made := f.b.asSDK(t, "POST /sandboxes", `{"templateID": "saved", "timeout": 3600, "allow_internet_access": true}`, key...)
	equal(t, "through E2B", reaches(f.a.own(t, api.Sandbox{ID: fmt.Sprint(made["sandboxID"])})), "a.test")
	status, _ = f.b.asSDK(t, "POST /sandboxes", `{"templateID": "saved", "network": {"denyOut": ["8.8.8.8"]}}`, key...)
	equal(t, "the status of a deny list alone", status, http.StatusBadRequest)
}
