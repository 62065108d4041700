package test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"strings"
	"testing"

	apps "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/test/testimage"
)

// A world is a cluster with the chart installed, Kiln, and the controller between them.
type world struct {
	*cluster
	kiln     *node
	registry *testimage.Registry
	image    string
	// tls is a folder with the chart's certificate.
	tls        string
	controller *controller
}

// newWorld has neither Kiln nor a controller yet.
func newWorld(t testing.TB, values map[string]any) *world {
	w := &world{cluster: startCluster(t), tls: t.TempDir()}
	w.registry, w.image = startRegistry(t)
	w.install(t, values)
	return w
}

// startWorld has a lone node.
func startWorld(t testing.TB) *world {
	w := newWorld(t, nil)
	if onFirecracker {
		w.kiln = startLab(t, w).node
	} else {
		w.kiln = startNode(t, w.registry.Host)
	}
	w.controller = w.startController(t, w.kiln.url)
	t.Cleanup(func() { w.wantNothingForbidden(t) })
	return w
}

func (w *world) install(t testing.TB, more map[string]any) {
	values := map[string]any{"kiln": map[string]any{"url": "https://kiln.example.com"}}
	maps.Copy(values, more)
	must(w.helm(t, values, "upgrade", "--install", "--create-namespace", "kiln"))(t)
	var secret corev1.Secret
	check(t, w.Get(context.Background(), client.ObjectKey{Namespace: home, Name: "kiln-tls"}, &secret))
	for name, content := range secret.Data {
		write(t, w.tls+"/"+name, string(content))
	}
}

func withNodes(config string) map[string]any {
	return map[string]any{"nodes": map[string]any{"enabled": true, "store": "file:///var/cache/kiln/store", "operatorKeySHA256": operatorHash, "config": config}}
}

type controller struct {
	*daemon
	router, metrics string
	http            *http.Client
}

// startController runs what the chart's Deployment would, as its service account.
func (w *world) startController(t testing.TB, kilnURL string, args ...string) *controller {
	var deployment apps.Deployment
	check(t, w.Get(context.Background(), client.ObjectKey{Namespace: home, Name: "kiln-controller"}, &deployment))
	pod := deployment.Spec.Template.Spec
	token := w.kubectl(t, "create", "token", pod.ServiceAccountName, "--namespace="+home, "--duration=3h")
	router, metrics, health := local(freePort(t)), local(freePort(t)), local(freePort(t))
	argv := append([]string{binary("kiln-controller")}, pod.Containers[0].Args...)
	argv = append(argv, "--router-tls="+w.tls, "--router-listen="+router, "--metrics-listen="+metrics, "--health-listen="+health)
	env := []string{"KUBECONFIG=" + w.kubeconfigFor(t, token), "KILN_URL=" + kilnURL, "KILN_API_KEY=" + operatorKey, "KILN_CA_FILE=" + w.tls + "/ca.crt"}
	c := &controller{daemon: startDaemon(t, env, append(argv, args...)...), router: "https://" + router, metrics: "http://" + metrics + "/metrics", http: w.trusting(t)}
	eventually(t, func() error {
		status, _, err := c.call(http.MethodGet, "http://"+health+"/readyz", nil, "")
		return is(fmt.Sprint(status, err), "200 <nil>")
	})
	return c
}

func (w *world) trusting(t testing.TB) *http.Client {
	return &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: must(cert.NewPool(w.tls + "/ca.crt"))(t)}, ForceAttemptHTTP2: true}}
}

func (c *controller) call(method, url string, header map[string]string, body string) (status int, _ string, _ error) {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	for name, value := range header {
		request.Header.Set(name, value)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return response.StatusCode, string(answer), err
}

// metric returns the value of one series, or "" if there is none.
func (c *controller) metric(series string) string {
	_, page, _ := c.call(http.MethodGet, c.metrics, nil, "")
	return append(regexp.MustCompile(`(?m)^`+regexp.QuoteMeta(series)+` (.*)`).FindStringSubmatch(page), "", "")[1]
}

func asJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}
