package test

import (
	"bytes"
	"fmt"
	"net/http"
	"os/exec"
	"strings"

	"github.com/gorilla/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"k8s.io/client-go/transport"
	upstream "sigs.k8s.io/agent-sandbox/clients/go/sandbox"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testimage"
)

func gate(s *space) {
	t, other := s.t, s.space(s.t)
	s.create("Sandbox", "a", `{spec: {`+plainPod+`}}`)
	s.ready("a")
	s.create("ServiceAccount", "nobody", "{}")
	key := func(tenant *api.Client, scope api.Scope) string {
		return "Bearer " + must(tenant.CreateKey(background, api.CreateKeyRequest{Scope: scope}))(t).Secret
	}
	must(s.kiln.CreateTenant(background, api.CreateTenantRequest{Name: "k8s-" + other.name}))(t)
	for who, c := range map[string]struct {
		header string
		status int
	}{
		"the user":                   {"Bearer " + s.token, 200},
		"the tenant's key":           {key(s.tenant, api.ScopeTenant), 200},
		"an operator":                {"bearer " + operatorKey, 200},
		"nobody":                     {"", 401},
		"an empty token":             {"Bearer ", 401},
		"a made-up token":            {"Bearer " + s.token + "x", 401},
		"a made-up key":              {"Bearer e2b_" + strings.Repeat("0", 40), 401},
		"another scheme":             {"Basic " + s.token, 401},
		"an account with no role":    {"Bearer " + s.kubectl("create", "token", "nobody"), 403},
		"a token for another party":  {"Bearer " + s.kubectl("create", "token", "user", "--audience=vault"), 401},
		"another namespace's user":   {"Bearer " + other.token, 403},
		"another tenant's key":       {key(other.tenant, api.ScopeTenant), 403},
		"the tenant's read-only key": {key(s.tenant, api.ScopeReadOnly), 403},
	} {
		status, answer := s.route("a", "GET /exists/x", "", map[string]string{"Authorization": c.header})
		equal(t, who+", who got "+answer, status, c.status)
		if c.status == http.StatusOK {
			continue
		}
		// Nor does a stranger reach a port, or learn which names exist.
		for _, name := range []string{"a", "absent"} {
			status, _ = s.route(name, "GET /", "", map[string]string{"Authorization": c.header, "X-Sandbox-Port": "80"})
			equal(t, who+", at a port of "+name, status, c.status)
		}
	}
	status, answer, err := s.controller.call(http.MethodGet, s.controller.router+"/healthz", nil, "")
	equal(t, "its health", fmt.Sprint(status, " ", answer, err), "200 {\"status\":\"ok\"}\n<nil>")
}

func routes(s *space) {
	t := s.t
	s.create("Sandbox", "a", `{spec: {podTemplate: {spec: {containers: [{CONTAINER, env: [{name: SANDBOX_BASE_DIR, value: /srv/base}]}]}}}}`)
	s.ready("a")
	s.sh("a", `mkdir -p /www/cgi-bin folder; echo hello >file; printf '#!/bin/sh\necho; env | grep ^HTTP_; cat' >/www/cgi-bin/echo; chmod +x /www/cgi-bin/echo
		httpd -p 80 -h /www; httpd -p 8888 -h /www`)
	port := func(number string) map[string]string { return map[string]string{"X-Sandbox-Port": number} }
	for _, c := range []struct {
		request, body string
		header        map[string]string
		want          []string
	}{
		{"POST /execute", `{"command": "pwd"}`, nil, []string{"200", `"stdout":"/srv/base\n"`, `"timed_out":false`}},
		{"POST /execute", `{"command": "sleep 1000", "timeout_seconds": 0.5}`, nil, []string{"200", `"exit_code":124`, `"timed_out":true`}},
		{"POST /execute", `{"command": ""}`, nil, []string{"200", `"exit_code":0`}},
		{"POST /execute", `{"command": "true", "timeout_seconds": -1}`, nil, []string{"400", "timeout_seconds"}},
		{"POST /execute", `true`, nil, []string{"400", `"detail"`}},
		{"POST /upload", `no form`, nil, []string{"400", "multipart"}},
		{"GET /download/%2Ffolder%2F..%2Ffile", "", nil, []string{"200 hello"}},
		{"GET /download/..%2F..%2Fetc%2Fhosts", "", nil, []string{"403"}},
		{"GET /list/folder/../..", "", nil, []string{"403"}},
		{"GET /download/absent", "", nil, []string{"404"}},
		{"GET /download/folder", "", nil, []string{"404"}},
		{"GET /list/file", "", nil, []string{"404"}},
		{"GET /list/folder", "", nil, []string{"200 []"}},
		{"GET /list/", "", nil, []string{"200", `"name":"folder"`}},
		{"GET /exists/file%2Fbelow", "", nil, []string{"200", `"exists":false`}},
		{"POST /cgi-bin/echo", "a body", port("80"), []string{"200", "HTTP_HOST=localhost:80", "a body"}},
		{"GET /cgi-bin/echo", "", nil, []string{"200", "HTTP_HOST=localhost:8888"}},
		{"GET /exists/file", "", port("81"), []string{"502", "81"}},
		{"GET /", "", port("0"), []string{"400", "X-Sandbox-Port"}},
		{"GET /", "", port("65536"), []string{"400", "X-Sandbox-Port"}},
		{"GET /", "", map[string]string{"X-Sandbox-ID": ""}, []string{"400", "X-Sandbox-ID"}},
		{"GET /", "", map[string]string{"X-Sandbox-Namespace": "a/b"}, []string{"400", "X-Sandbox-Namespace"}},
		{"GET /exists/file", "", map[string]string{"X-Sandbox-ID": "absent"}, []string{"502", "does not exist"}},
		{"GET /exists/file", "", map[string]string{"X-Sandbox-UID": "an earlier one"}, []string{"502"}},
		{"GET /cgi-bin/echo", "", map[string]string{"X-Sandbox-Pod-IP": "127.0.0.1"}, []string{"200", "HTTP_HOST=localhost:8888"}},
	} {
		status, answer := s.route("a", c.request, c.body, c.header)
		contains(t, fmt.Sprint(c.request, " gave ", status, " ", answer), c.want...)
		if strings.Contains(answer, s.token) {
			t.Errorf("%s gave the guest the caller's token", c.request)
		}
	}
}

func streams(s *space) {
	t := s.t
	program, image := t.TempDir()+"/server", busybox(t)
	must(output(exec.Command("go", "build", "-ldflags=-s -w", "-o", program, "./server")))(t)
	image.Layers = []testimage.Layer{{testimage.HostFile("server", program)}}
	image.Entrypoint, image.Cmd = nil, []string{"/server"}
	s.pool("p", 0, fmt.Sprintf(`podTemplate: {spec: {containers: [{name: main, image: %q, %s, readinessProbe: {tcpSocket: {port: 9090}}}]}}`, image.Push(t, s.registry, "server:1"), small))
	s.claim("a", `warmPoolRef: {name: p}`)
	status, answer := s.route("a", "POST /execute", `{"command": "true"}`, nil)
	contains(t, fmt.Sprint(status, answer), "200", `"exit_code":127`, "/bin/sh")

	secure := s.trusting(t).Transport.(*http.Transport).TLSClientConfig
	address := strings.TrimPrefix(s.controller.router, "https://")
	conn := must(grpc.NewClient(address, grpc.WithTransportCredentials(credentials.NewTLS(secure))))(t)
	defer conn.Close()
	ctx := metadata.AppendToOutgoingContext(t.Context(), "x-sandbox-id", "a", "x-sandbox-namespace", s.name, "x-sandbox-port", "9090", "authorization", "Bearer "+s.token)
	stream := must(health.NewHealthClient(conn).Watch(ctx, &health.HealthCheckRequest{}))(t)
	equal(t, "a stream's first message", must(stream.Recv())(t).Status, health.HealthCheckResponse_SERVING)
	_, err := health.NewHealthClient(conn).Check(ctx, &health.HealthCheckRequest{Service: "absent"})
	contains(t, fmt.Sprint(err), "NotFound")

	socket, response, err := (&websocket.Dialer{TLSClientConfig: secure}).Dial("wss://"+address, http.Header{
		"X-Sandbox-Id": {"a"}, "X-Sandbox-Namespace": {s.name}, "X-Sandbox-Port": {"8080"}, "Authorization": {"Bearer " + s.token},
	})
	check(t, err)
	defer response.Body.Close()
	defer socket.Close()
	check(t, socket.WriteMessage(websocket.TextMessage, []byte("there and back")))
	_, echo, err := socket.ReadMessage()
	equal(t, "a WebSocket's echo", fmt.Sprint(string(echo), err), "there and back<nil>")
}

func useFromGo(s *space) {
	t := s.t
	s.pool("p", 1, plainPod)
	config := *s.config
	config.BearerToken = s.token
	sandbox := must(upstream.New(background, upstream.Options{
		WarmPoolName: "p", Namespace: s.name, APIURL: s.controller.router, RestConfig: &config, SandboxReadyTimeout: patience, PerAttemptTimeout: patience, Quiet: true,
		HTTPTransport: transport.NewBearerAuthRoundTripper(s.token, s.trusting(t).Transport),
	}))(t)
	check(t, sandbox.Open(background))
	content := bytes.Repeat([]byte{0, 1, 254, 255}, 1<<16)
	check(t, sandbox.Write(background, `a "b".bin`, content))
	check(t, sandbox.Suspend(background))
	check(t, sandbox.Resume(background))
	equal(t, "the command's output", must(sandbox.Run(background, "wc -c <'a \"b\".bin'"))(t).Stdout, "262144\n")
	equal(t, "that the file came back", bytes.Equal(must(sandbox.Read(background, `a "b".bin`))(t), content), true)
	equal(t, "the listing", must(sandbox.List(background, "."))(t)[0].Size, 262144)
	equal(t, "that another exists", must(sandbox.Exists(background, "b"))(t), false)
	check(t, sandbox.Close(background))
	s.awaitBoxes()
}
