package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

// A schema is as much of JSON Schema as it takes to find each field.
type schema struct {
	Ref        string `json:"$ref"`
	Type       any
	Properties map[string]schema
	Items      *schema
}

// oversized returns, by the name of the field, values of s with one field far too large.
func (s schema) oversized(named map[string]schema) map[string]any {
	if s.Ref != "" {
		return named[path.Base(s.Ref)].oversized(named)
	}
	long, values := strings.Repeat("x", 1<<20), map[string]any{}
	switch {
	case s.Properties != nil:
		for field, inner := range s.Properties {
			for name, value := range inner.oversized(named) {
				values["."+field+name] = map[string]any{field: value}
			}
		}
	case s.Items != nil:
		for name, value := range s.Items.oversized(named) {
			values["[0]"+name] = []any{value}
		}
	case s.Type == "object":
		values[" key"], values[" value"] = map[string]any{long: "x"}, map[string]any{"x": long}
	case s.Type == "string":
		values[""] = long
	}
	return values
}

// TestOversizedRequests takes its routes and fields from the node, so that it covers those
// that are added. The node may accept a value that it passes on, but may not keep or
// repeat one.
func TestOversizedRequests(t *testing.T) {
	testenv.Slow(t)
	const mostMiB, mostCPU, longestAnswer = 96, 20 * time.Second, 16 << 10
	n := startNode(t, opensIdleHook)
	b := n.create(t, api.CreateRequest{})
	must(n.SetSecret(t.Context(), "KEPT", api.SecretRequest{Value: madeUpToken()}))(t)
	existing := objects{
		"sandboxes": b.ID, "checkpoints": b.checkpoint(api.CheckpointRequest{}).ID, "templates": "busybox", "secrets": "KEPT",
		"processes": b.start(api.ExecRequest{Shell: "sleep 9999"}).ID, "volumes": n.volume(t, api.VolumeRequest{}),
		"webhooks": must(n.CreateWebhook(t.Context(), idleHook))(t).ID,
	}
	var document struct {
		Components struct{ Schemas map[string]schema }
	}
	check(t, json.Unmarshal([]byte(n.ask(t, "", http.MethodGet, "/openapi.json", "").body), &document))

	count := 0
	send := func(name, method, path, body string, refuse bool) {
		var answer reply
		took := n.costOf(t, func() { answer = n.ask(t, n.key, method, path, body, "X-API-KEY", n.key) })
		if answer.status == http.StatusInternalServerError || refuse && answer.status < http.StatusBadRequest ||
			len(answer.body) > longestAnswer || took.grewMiB > mostMiB || took.cpu > mostCPU {
			t.Errorf("%s: took %+v, and the answer is %d with %d bytes: %.200s", name, took, answer.status, len(answer.body), answer.body)
		}
		count++
	}
	flood := func(method, path, field string) {
		for name, value := range map[string]string{
			"a million values": "[" + strings.Repeat("{},", 1<<20) + "{}]",
			"nesting":          strings.Repeat("[", 5000) + strings.Repeat("]", 5000),
			"5 MiB":            `"` + strings.Repeat("x", 5<<20) + `"`,
		} {
			send(fmt.Sprint(method, " ", path, ": ", name), method, path, fmt.Sprintf(`{%q:%s}`, field, value), true)
		}
	}
	flood(http.MethodPost, "/sandboxes", "volumeMounts")
	for _, op := range n.operations(t) {
		body, takesJSON := op.RequestBody.Content["application/json"]
		if !takesJSON || op.Scope != api.ScopeTenant {
			continue
		}
		path, usual := existing.request(t, op)
		flood(op.method, path, "secrets")
		for name, field := range body.Schema.oversized(document.Components.Schemas) {
			var request map[string]any
			check(t, json.Unmarshal([]byte(usual), &request))
			maps.Copy(request, field.(map[string]any))
			send(op.ID+name, op.method, path, string(must(json.Marshal(request))(t)), false)
		}
	}
	if t.Logf("%d requests", count); count < 100 {
		t.Error("the document has too few fields")
	}
	if kept := len(n.ask(t, n.key, http.MethodGet, "/v1/sandboxes", "").body + n.ask(t, n.key, http.MethodGet, "/v1/templates", "").body + n.log()); kept > 512<<10 {
		t.Errorf("the listings and the log have %d bytes", kept)
	}
	for _, made := range must(n.ListSandboxes(t.Context(), api.ListOptions{}))(t).Sandboxes {
		check(t, n.DeleteSandbox(t.Context(), made.ID))
	}
}

// BenchmarkTenfold compares a large request with one ten times as large.
func BenchmarkTenfold(b *testing.B) {
	n := startNode(b, "")
	guest := n.create(b, api.CreateRequest{})
	numbered := func(format string, count int) (all []string) {
		for i := range count {
			all = append(all, fmt.Sprintf(format, i))
		}
		return all
	}
	pairs := func(count int) map[string]string {
		all := map[string]string{}
		for _, name := range numbered("N%d", count) {
			all[name] = strings.Repeat("v", 100)
		}
		return all
	}
	building := func(request api.BuildRequest) api.BuildRequest {
		request.Name, request.DiskBytes = "large", 64<<20
		return request
	}
	for _, c := range []struct {
		name  string
		usual int
		send  func(count int)
	}{
		{"labels", 6, func(count int) { guest.update(api.UpdateRequest{Labels: pairs(count)}) }},
		{"rules", 100, func(count int) { guest.setEgress(api.EgressPolicy{Deny: numbered("*.site%d.test", count)}) }},
		{"variables", 100, func(count int) { must(guest.exec(api.ExecRequest{Command: []string{"true"}, Env: pairs(count)}))(b) }},
		{"arguments", 5000, func(count int) {
			must(guest.exec(api.ExecRequest{Command: slices.Concat([]string{"true"}, numbered("%d", count))}))(b)
		}},
		{"output", 400 << 10, func(count int) { guest.sh(fmt.Sprintf("yes | head -c %d", count)) }},
		{"steps", 90, func(count int) {
			text := "FROM scratch\n" + strings.Join(numbered("COPY a /%d\n", count), "")
			files := strings.NewReader(string(img.Layer{img.File("a", "")}.Tar(b)))
			must(n.BuildTemplate(b.Context(), building(api.BuildRequest{Dockerfile: &api.Dockerfile{Text: text, NoCache: true}}), files, nil))(b)
		}},
	} {
		b.Run(c.name, func(b *testing.B) {
			compare(b, [2]string{"usual", "tenfold"}, func(which int) time.Duration {
				start := time.Now()
				c.send(c.usual * cmp.Or(10*which, 1))
				return time.Since(start)
			})
		})
	}
}

func TestCollectedOutputIsBoundedForEachTenant(t *testing.T) {
	testenv.Slow(t)
	const calls, each = 40, api.MaxCollectedOutput
	n := startNode(t, "")
	b := n.create(t, api.CreateRequest{Size: api.Size{MemoryBytes: 256 << 20}})
	b.sh(fmt.Sprintf("yes | head -c %d >/output", each))
	var whole, cut int
	var mu sync.Mutex
	var all sync.WaitGroup
	// Each command holds its answer open until all have written theirs.
	script := fmt.Sprintf("cat /output; echo >> /done; until [ $(wc -l < /done) = %d ]; do sleep 2; done", calls)
	for range calls {
		all.Go(func() {
			result, err := b.exec(api.ExecRequest{Shell: script})
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				t.Error(err)
			} else if result.Truncated != (len(result.Stdout) < each) {
				t.Errorf("an answer has %d bytes, and truncated is %v", len(result.Stdout), result.Truncated)
			} else if whole += len(result.Stdout); result.Truncated {
				cut++
			}
		})
	}
	all.Wait()
	if cut == 0 {
		t.Errorf("the node held %d MiB at once", whole>>20)
	}
	equal(t, "a later answer's length", len(must(b.exec(api.ExecRequest{Shell: "cat /output"}))(t).Stdout), each)
}
