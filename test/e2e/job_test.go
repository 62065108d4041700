package e2e

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

var bakeBaseOnce sync.Once

// withBase returns the shared node with the default template, baked through the CLI.
// The slow tier pulls it from a real registry; the quick one uploads it.
func withBase(t testing.TB) *testNode {
	t.Helper()
	n := shared(t)
	bakeBaseOnce.Do(func() {
		args := []string{"template", "base"}
		if os.Getenv("KILN_TEST_SLOW") != "" {
			image := must(template.BaseImage(t.Context(), template.BaseOptions{}))(t)
			args = []string{"template", "build", "base", "--image", testimage.StartRegistry(t).PushLayout(t, "kiln/base:v1", strings.TrimPrefix(image, "oci:"))}
		}
		n.show(t, append(args, "--memory", "512MiB")...)
	})
	return n
}

// show runs the CLI, which must succeed, and logs a transcript.
func (n *testNode) show(t testing.TB, args ...string) string {
	t.Helper()
	stdout, stderr, status := n.kiln(t, "", args...)
	t.Logf("$ kiln %s\n%s%s", strings.Join(args, " "), stderr, stdout)
	if status != 0 {
		t.FailNow()
	}
	return stdout
}

func TestAnImageBecomesASandboxThatRunsPython(t *testing.T) {
	n := withBase(t)
	n.show(t, "template", "ls")
	baked := must(n.GetTemplate(t.Context(), "base"))(t)
	if vmmtest.VMM() == "firecracker" {
		equal(t, "the VMM and kernel", baked.Platform.VMM+" "+baked.Kernel.Flavor, "firecracker tuned")
	}
	got := n.show(t, "run", "--verbose", "base", "--", "python", "-c", "import getpass, os; print(6 * 7, getpass.getuser(), os.getcwd(), os.uname().release)")
	equal(t, "the output", got, "42 user /home/user "+baked.Kernel.Release+"\n")

	b := n.create(t, api.CreateRequest{Template: "base"})
	equal(t, "the start", b.StartedFrom, api.StartedFromSnapshot)
	b.expect("sudo -n id -u 2>&1; for p in bash git curl; do command -v $p >/dev/null || echo no $p; done; test -s /etc/ssl/certs/ca-certificates.crt", "0")
}

func TestStartAndReady(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	must(n.bake(t, api.BuildRequest{
		Name:  "server",
		Start: "mkdir -p /www; sleep 1; cat /proc/sys/kernel/random/uuid >/www/index.html; exec httpd -f -p 8080 -h /www",
		Ready: api.ReadyOnPort(8080),
	}, vmmtest.Busybox(t)))(t)
	const fetch = "wget -qO- http://127.0.0.1:8080"
	a, b := n.create(t, api.CreateRequest{Template: "server"}), n.create(t, api.CreateRequest{Template: "server"})
	page := a.sh(fetch)
	equal(t, "the length of the page", len(page), 36)
	b.expect(fetch, page) // the server started once, at bake time

	check(t, n.DeleteTemplate(t.Context(), "server"))
	wantError(t, failure(n.CreateSandbox(t.Context(), api.CreateRequest{Template: "server"})), api.CodeTemplateNotFound)
	a.cycle()
	a.expect(fetch, page)

	t.Run("processes go by name, and are waited for", func(t *testing.T) {
		ctx := t.Context()
		check(t, n.Signal(ctx, a.ID, api.StartProcessID, api.SignalRequest{Signal: "KILL"}))
		equal(t, "the start command's status", must(n.Wait(ctx, a.ID, api.StartProcessID))(t).Code, 137)
		loud := api.ExecRequest{Name: "loud-1", Shell: "echo >>/runs; head -c 200000 /dev/zero; exit 3"}
		for range 2 {
			equal(t, "the id", must(n.StartProcess(ctx, a.ID, loud))(t).ID, loud.Name)
			equal(t, "the status", must(n.Wait(ctx, a.ID, loud.Name))(t).Code, 3)
		}
		a.in(t).expect("wc -l </runs", "1")
		wantError(t, failure(n.StartProcess(ctx, a.ID, api.ExecRequest{Name: loud.Name, Shell: "true"})), api.CodeIdempotencyMismatch)
		wantError(t, failure(n.Wait(ctx, a.ID, "absent")), api.CodeProcessNotFound)

		request := must(http.NewRequestWithContext(ctx, http.MethodGet, n.url+"/v1/sandboxes/"+a.ID+"/processes/loud-1/output?follow=true&quiet=true", nil))(t)
		request.Header.Set("Authorization", "Bearer "+n.key)
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		defer response.Body.Close()
		equal(t, "the lines of a quiet stream", strings.Count(string(must(io.ReadAll(response.Body))(t)), "\n"), 2)
	})

	t.Run("a boot runs the start command again", func(t *testing.T) {
		b := b.in(t)
		b.pause(api.PauseRequest{DiskOnly: true})
		b.resume()
		if again := b.sh("until " + fetch + "; do sleep 0.2; done"); again == page || len(again) != 36 {
			t.Errorf("the page is %q, and before the boot was %q", again, page)
		}
	})
}

// The node checks, as the test ends, that none of these has left anything.
func TestFailuresAreClearAndLeaveNothing(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "[admission]\ncpus = 2\ncpu_overcommit = 1\ndisk_reserve = \"256MiB\"\n")
	ctx, image := t.Context(), vmmtest.Busybox(t)
	build := func(request api.BuildRequest) error {
		return failure(n.BuildTemplate(ctx, request, nil, func(string) {}))
	}
	registry := testimage.MemoryRegistry(t, nil)
	wantError(t, build(api.BuildRequest{Name: "x", Image: registry.Host + "/absent:v1"}), api.CodeImageNotFound, "absent")
	wantError(t, build(api.BuildRequest{Name: "x", Image: image}), api.CodeInvalidRequest, "upload")
	wantError(t, build(api.BuildRequest{Name: "../x", Image: "a"}), api.CodeInvalidRequest, "cannot name a template")
	wantError(t, build(api.BuildRequest{Name: "x", Image: "a", Size: api.Size{MemoryBytes: 512}}), api.CodeInvalidRequest, "128MiB")
	wantError(t, failure(n.BuildTemplate(ctx, api.BuildRequest{Name: "x"}, strings.NewReader("no archive"), func(string) {})), api.CodeImageInvalid)
	wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{Template: "absent"})), api.CodeTemplateNotFound, "absent", "kiln template")
	wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{})), api.CodeTemplateNotFound, "kiln template base")

	// A failed build leaves the template that it would have replaced.
	before := must(n.GetTemplate(ctx, busybox))(t).BuildID
	wantError(t, failure(n.bake(t, api.BuildRequest{Name: busybox, Start: "echo no config >&2; exit 9", Ready: "false"}, image)),
		api.CodeBuildFailed, "status 9", "no config")
	equal(t, "the build", must(n.GetTemplate(ctx, busybox))(t).BuildID, before)
	n.wantNoStrays(t)

	// Creates are cancelled at each moment from the slot's making on.
	for _, folder := range []string{"machines", "slots"} {
		cancelled, cancel := context.WithCancel(ctx)
		var creating sync.WaitGroup
		creating.Go(func() {
			defer cancel()
			_, _ = n.CreateSandbox(cancelled, api.CreateRequest{Template: busybox, Boot: true})
		})
		for n.entries(folder) == 0 && cancelled.Err() == nil {
			runtime.Gosched()
		}
		cancel()
		creating.Wait()
		n.wantNoStrays(t)
		equal(t, "the sandboxes after a cancelled create", len(must(n.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes), 0)
	}

	first, _ := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{Template: busybox})), api.CodeNoCapacity, "cpu_overcommit")
	wantError(t, failure(n.Fork(ctx, first.ID, api.ForkRequest{})), api.CodeNoCapacity)
	status := must(n.Node(ctx))(t)
	equal(t, "reserved and admissible CPUs, and refusals", [3]int64{status.Capacity.CPU.Reserved, status.Capacity.CPU.Admissible, int64(status.Refused[api.CodeNoCapacity])}, [3]int64{2, 0, 2})
	first.delete()
	n.create(t, api.CreateRequest{}).expect("echo works", "works")
}

func TestAKernelThatDoesNotBoot(t *testing.T) {
	n := newNode(t, "")
	// The headers are whole, and the code is invalid instructions.
	elf := must(os.ReadFile(vmmtest.Kernel(t).Path))(t)
	for i := 2<<20 + 4096; i < 10<<20; i += 2 {
		elf[i], elf[i+1] = 0x0f, 0x0b
	}
	path := filepath.Join(n.dir, "vmlinux")
	check(t, os.WriteFile(path, elf, 0o644))
	n.config = "kernel = '" + path + "'\n[sandbox]\nstart_timeout = '10s'\n"
	n.start(t)
	wantError(t, failure(n.bake(t, api.BuildRequest{Name: "x"}, vmmtest.Busybox(t))), api.CodeBuildFailed, "boot: ")
}

// TestTheAPIAsCurlUsesIt sends what people type, with no client in between.
func TestTheAPIAsCurlUsesIt(t *testing.T) {
	n := shared(t)
	call := func(key, method, path, body string) (int, map[string]any) {
		request := must(http.NewRequestWithContext(t.Context(), method, n.url+path, strings.NewReader(body)))(t)
		request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		request.Header.Set("Authorization", "Bearer "+key)
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		defer response.Body.Close()
		var answer map[string]any
		_ = json.Unmarshal(must(io.ReadAll(response.Body))(t), &answer)
		if response.StatusCode >= 400 {
			equal(t, "the type of an error", response.Header.Get("Content-Type"), api.MediaProblem)
		}
		return response.StatusCode, answer
	}
	status, created := call(n.key, "POST", "/v1/sandboxes", "\ufeff{\r\n\"template\": \"busybox\"}\r\n")
	equal(t, "the status of a create", status, http.StatusCreated)
	path := "/v1/sandboxes/" + n.own(t, api.Sandbox{ID: created["id"].(string)}).ID
	_, result := call(n.key, "POST", path+"/exec", `{"shell": "echo hi; exit 2"}`)
	equal(t, "the result", [2]any{result["stdout"], result["exit_code"]}, [2]any{"hi\n", 2.0})

	for _, test := range []struct{ key, method, path, body, code, detail string }{
		{"", "GET", path, "", "unauthorized", "KILN_API_KEY"},
		{"e2b_" + strings.Repeat("0", 40), "GET", path, "", "unauthorized", ""},
		{n.key, "GET", "/v1/nothing", "", "not_found", "openapi.json"},
		{n.key, "GET", "/v1/sandboxes/..%2f..%2fx", "", "sandbox_not_found", ""},
		{n.key, "POST", "/v1/sandboxes", `{"templ": "x"}`, "invalid_request", "body.templ:"},
		{n.key, "POST", "/v1/sandboxes", `{"template":`, "invalid_request", ""},
		{n.key, "POST", "/v1/sandboxes", `{"template": "busybox", "timeout_seconds": -1}`, "invalid_request", "timeout_seconds"},
		{n.key, "POST", "/v1/sandboxes", `{"template": "busybox", "env": {"A=B": ""}}`, "invalid_request", "A=B"},
		{n.key, "POST", path + "/exec", `{"shell": "` + strings.Repeat("x", 4<<20) + `"}`, "too_large", ""},
		{n.key, "POST", path + "/fork", `{"count": 101}`, "invalid_request", "100"},
	} {
		_, problem := call(test.key, test.method, test.path, test.body)
		equal(t, "the code for "+test.path, problem["code"], any(test.code))
		detail, _ := problem["detail"].(string)
		wantText(t, detail, test.detail)
	}
	status, paused := call(n.key, "POST", path+"/pause", "")
	equal(t, "a pause with no body", [2]any{status, paused["state"]}, [2]any{200, "paused"})
	if database := string(must(os.ReadFile(filepath.Join(n.dataDir, "kiln.db")))(t)); strings.Contains(database, n.key) {
		t.Error("the database holds the key itself")
	}
	equal(t, "the mode of admin.key", must(os.Stat(filepath.Join(n.dataDir, "admin.key")))(t).Mode(), 0o600)
}

func TestTheStockKernelStandsIn(t *testing.T) {
	testenv.Slow(t)
	n := newNode(t, "")
	if os.Getenv("KILN_TEST_KERNEL") != "" {
		t.Skip("KILN_TEST_KERNEL names the kernel")
	}
	n.onStockKernel(t)
	n.start(t)
	n.bakeBusybox(t)
	baked := must(n.GetTemplate(t.Context(), busybox))(t).Kernel
	equal(t, "the kernel", baked.Flavor, "stock")
	b := n.create(t, api.CreateRequest{})
	b.cycle()
	b.expect("uname -r", baked.Release)
}
