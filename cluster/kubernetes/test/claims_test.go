package test

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestClaims(t *testing.T) {
	w := startWorld(t)
	t.Run("the chart", w.testChart)
	t.Run("upstream's Python client", func(t *testing.T) { w.space(t).useFromPython(func(string) {}) })
}

func (s *space) python(token string, args ...string) *exec.Cmd {
	program := exec.CommandContext(s.t.Context(), python, args...)
	// The requests library lets these bundles win over the client's own CA.
	program.Env = append(os.Environ(), "KUBECONFIG="+s.kubeconfigFor(s.t, token), "REQUESTS_CA_BUNDLE=", "CURL_CA_BUNDLE=")
	return program
}

// useFromPython claims a sandbox, works in it, suspends and resumes it, and deletes it.
func (s *space) useFromPython(meanwhile func(name string)) {
	t := s.t
	s.pool("web", 1, `podTemplate: {spec: {containers: [{CONTAINER, command: [sh, -c, '`+strings.ReplaceAll(counter, "$(", "$$(")+`'], env: [{name: GREETING, value: hello}]}]}}`)
	s.awaitPool("web", 1)

	program := s.python(s.token, "testdata/client.py", s.controller.router, s.tls+"/ca.crt", s.token, s.name)
	program.Stderr = t.Output()
	goOn, said := must(program.StdinPipe())(t), must(program.StdoutPipe())(t)
	check(t, program.Start())
	name := strings.TrimSpace(must(bufio.NewReader(said).ReadString('\n'))(t))

	box := s.box(name)
	equal(t, "its start", box.StartedFrom, api.StartedFromPool)
	equal(t, "its VMM", box.Platform.VMM, map[bool]string{true: "firecracker", false: "qemu"}[s.kiln.daemon == nil])
	count := s.wantCounting(name, 0)
	meanwhile(name)

	s.kubectl("patch", "sandbox", name, "--type=merge", `--patch={"spec": {"operatingMode": "Suspended"}}`)
	s.await("Sandbox", name, "Suspended=True/PodTerminated")
	s.await("SandboxClaim", name, "Ready=False/SandboxSuspended")
	equal(t, "its state in Kiln", s.box(name).State, api.StatePaused)
	status, _ := s.route(name, "GET /exists/answer", "", nil)
	equal(t, "the router's answer meanwhile", status, 502)

	s.kubectl("patch", "sandbox", name, "--type=merge", `--patch={"spec": {"operatingMode": "Running"}}`)
	equal(t, "the sandbox that was resumed", s.ready(name).ID, box.ID)
	s.await("Sandbox", name, "Suspended=False/NotSuspended")
	s.wantCounting(name, count)
	s.awaitEvent(name, "Resumed")

	check(t, errors.Join(goOn.Close(), program.Wait()))
	s.awaitGone("Sandbox", name)
	s.awaitBoxes()
	equal(t, "the claims that were timed", s.controller.metric(`kiln_controller_claim_ready_seconds_count{launch_type="warm"}`), "1")
}

func (w *world) testChart(t *testing.T) {
	outside := map[string]any{"url": "https://kiln.example.com", "caSecret": "roots", "fingerprint": "00"}
	for _, values := range []map[string]any{
		{"kiln": outside, "namespaces": []string{"default", "kube-public"}, "router": map[string]any{"tls": false}},
		withNodes("[egress]\nopen = ['10.1.0.0/16']"),
	} {
		must(w.helm(t, values, "lint", "--strict"))(t)
		apply := w.command(t, "kubectl", "apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "--filename=-")
		apply.Stdin = strings.NewReader(must(w.helm(t, values, "template", "kiln"))(t))
		contains(t, must(output(apply))(t), "deployment.apps/kiln-controller")
	}
	if _, err := w.helm(t, nil, "template", "kiln"); err == nil || !strings.Contains(err.Error(), "set kiln.url") {
		t.Errorf("with no values, the chart gives %v", err)
	}
}
