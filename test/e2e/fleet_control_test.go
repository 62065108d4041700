package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
)

type span struct {
	Trace, ID, Parent, Name string
	Resource, Attributes    map[string]any
}

// startCollector runs the Collector's receiver at 203.0.113.40:4318.
func startCollector(t *testing.T, w *world) (spans func() []span) {
	notInLab(t, "Go, to build the collector")
	program, address := filepath.Join(t.TempDir(), "collector"), freeAddress(t)
	if output, err := exec.Command("go", "build", "-C", "../collector", "-o", program).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	cmd, printed := exec.CommandContext(t.Context(), program, address), must(os.Create(program+".out"))(t)
	cmd.Stdout, cmd.Stderr = printed, t.Output()
	check(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Wait(), printed.Close() })
	go forwardTo(w.listen(t, "203.0.113.40:4318"), namespace{}, address)
	return func() (all []span) {
		for line := range strings.Lines(string(must(os.ReadFile(printed.Name()))(t))) {
			if s := (span{}); json.Unmarshal([]byte(line), &s) == nil {
				all = append(all, s)
			}
		}
		return all
	}
}

func TestFleetHasOneTraceOneIssuerAndOneHistory(t *testing.T) {
	authority, jobs := newSiteAuthority(t, "hooks.test"), newJobIssuer(t)
	config := fmt.Sprintf("[secrets]\nca_file = %q\n[identity]\nissuer = 'https://kiln.test'\n", authority.file) + jobs.config("default")
	ctx, f := t.Context(), newFleet(t, config, config)
	spans := startCollector(t, f.world)
	for _, m := range f.members {
		m.env = append(m.env, "OTEL_EXPORTER_OTLP_ENDPOINT=http://203.0.113.40:4318", "OTEL_SERVICE_NAME=sandboxes", "OTEL_BSP_SCHEDULE_DELAY=100")
	}
	f.start(t)
	f.b.bakeBusybox(t)
	r := &receiver{}
	r.up(t, f.world, authority)
	f.resolve("hooks.test", "203.0.113.10")
	hook := must(f.a.CreateWebhook(ctx, api.CreateWebhookRequest{URL: "https://hooks.test/", Events: []string{api.EventCreated}}))(t)
	key := must(f.b.SignOn(ctx, api.SignOnRequest{Token: jobs.token(t, "default", nil)}))(t).Secret

	const caller = "00f067aa0ba902b7"
	traced := func(trace, path, body string, wantNames ...string) reply {
		t.Helper()
		answer := f.a.ask(t, key, http.MethodPost, path, body, "Traceparent", "00-"+trace+"-"+caller+"-01")
		eventually(t, func() error {
			all := slices.DeleteFunc(spans(), func(s span) bool { return s.Trace != trace })
			var names []string
			for _, s := range all {
				names = append(names, fmt.Sprint(s.Resource["service.name"], " ", f.byID(t, s.Resource["service.instance.id"].(string)).name, " ", s.Name))
				if s.Parent != caller && !slices.ContainsFunc(all, func(parent span) bool { return parent.ID == s.Parent }) {
					return fmt.Errorf("the parent of %+v is not in the trace", s)
				}
			}
			for _, name := range wantNames {
				if !slices.Contains(names, "sandboxes "+name) {
					return fmt.Errorf("after %+v, there is no span %q among %q", answer, name, names)
				}
			}
			return nil
		})
		return answer
	}
	var created api.Sandbox
	check(t, json.Unmarshal([]byte(traced(strings.Repeat("1", 32), "/v1/sandboxes", `{"template":"busybox","placement":{"labels":{"name":"b"}}}`,
		"a POST /v1/sandboxes", "b peer create", "b origin", "b commit").body), &created))
	traced(strings.Repeat("2", 32), "/v1/sandboxes/"+created.ID+"/pause", "{}", "a POST /v1/sandboxes/{id}/pause", "b POST /v1/sandboxes/{id}/pause", "b store")
	if strings.Contains(fmt.Sprint(spans()), key) {
		t.Error("a span has the key")
	}

	f.a.create(t, api.CreateRequest{Placement: api.Placement{Node: f.a.id}})
	r.await(t, "/", 2)
	eventually(t, func() error {
		if got := must(f.b.Deliveries(ctx, hook.ID, api.DeliveryOptions{}))(t).Attempts; len(got) != 2 || got[0].Node == got[1].Node {
			return fmt.Errorf("the history is %+v", got)
		}
		return nil
	})

	keysOn := func(m *member) string { return string(must(m.IssuerDocument(ctx, api.KeySetPath))(t)) }
	before := keysOn(f.b)
	equal(t, "the other node's keys", keysOn(f.a), before)
	if must(f.a.RotateIssuer(ctx, api.RotateIssuerRequest{Revoke: true}))(t); keysOn(f.b) == before || keysOn(f.b) != keysOn(f.a) {
		t.Error("a revocation has not reached the other node")
	}
	equal(t, "the other node's subjects", must(f.a.Identity(ctx))(t).Subject, must(f.b.Identity(ctx))(t).Subject)

	check(t, must(api.NewClient(f.a.url, key))(t).SignOff(ctx))
	equal(t, "the status after a sign-off elsewhere", f.b.ask(t, key, http.MethodGet, "/v1/node", "").status, http.StatusUnauthorized)
	f.b.stop(syscall.SIGTERM)
	equal(t, "the nodes that a history lacks", fmt.Sprint(must(f.a.Deliveries(ctx, hook.ID, api.DeliveryOptions{}))(t).Unanswered), fmt.Sprint([]string{f.b.id}))
	f.b.start(t)
}
