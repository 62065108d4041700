package test

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	builtin "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/keyutil"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/test/testenv"
)

const home = "agent-sandbox-system"

// A cluster is a control plane with upstream's CRDs. Its client is an administrator's.
type cluster struct {
	client.WithWatch
	config          *rest.Config
	dir, kubeconfig string
	url             string
	apiServer       *daemon
}

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
rules: [{level: Metadata, users: ["system:serviceaccount:` + home + `:kiln-controller"], omitStages: [RequestReceived]}]`

func startCluster(t testing.TB) *cluster {
	wanted(t)
	dir, etcd, port, token := t.TempDir(), "http://"+local(freePort(t)), freePort(t), rand.Text()
	c := &cluster{dir: dir, url: "https://" + local(port)}
	database := startDaemon(t, nil, testenv.Program(t, "etcd"), "--data-dir="+dir+"/etcd", "--listen-client-urls="+etcd, "--advertise-client-urls="+etcd,
		"--listen-peer-urls=http://"+local(freePort(t)))
	key := write(t, dir+"/accounts.key", string(must(keyutil.MakeEllipticPrivateKeyPEM())(t)))
	argv := []string{
		testenv.Program(t, "kube-apiserver"), "--etcd-servers=" + etcd, "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", fmt.Sprint("--secure-port=", port),
		"--cert-dir=" + dir, "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24", "--allow-privileged",
		"--authorization-mode=RBAC", "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
		"--token-auth-file=" + write(t, dir+"/tokens", token+",admin,admin,system:masters\n"),
		"--service-account-key-file=" + key, "--service-account-signing-key-file=" + key, "--service-account-issuer=https://kubernetes.default.svc",
	}
	if _, measured := t.(*testing.B); !measured {
		argv = append(argv, "--audit-log-path="+dir+"/audit", "--audit-policy-file="+write(t, dir+"/audit.yaml", auditPolicy))
	}
	c.apiServer, c.kubeconfig = startDaemon(t, nil, argv...), c.kubeconfigFor(t, token)
	c.awaitAPIServer(t)

	upstream := must(output(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/agent-sandbox")))(t)
	c.kubectl(t, "create", "--filename", upstream+"/k8s/crds")
	c.kubectl(t, "wait", "--for=condition=Established", "crd", "--all")
	manager := startDaemon(t, nil, testenv.Program(t, "kube-controller-manager"), "--kubeconfig="+c.kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--controllers=garbagecollector,namespace,serviceaccount,disruption")
	database.quiet, c.apiServer.quiet, manager.quiet = true, true, true

	scheme := runtime.NewScheme()
	for _, add := range []func(*runtime.Scheme) error{builtin.AddToScheme, agents.AddToScheme, extensions.AddToScheme} {
		check(t, add(scheme))
	}
	c.config = must(clientcmd.BuildConfigFromFlags("", c.kubeconfig))(t)
	c.config.QPS = -1
	c.WithWatch = must(client.NewWithWatch(c.config, client.Options{Scheme: scheme}))(t)
	return c
}

func (c *cluster) awaitAPIServer(t testing.TB) {
	eventually(t, func() error {
		if _, err := os.Stat(c.dir + "/apiserver.crt"); err != nil {
			return err
		}
		config, err := clientcmd.BuildConfigFromFlags("", c.kubeconfig)
		if err != nil {
			return err
		}
		response, err := must(rest.HTTPClientFor(config))(t).Get(c.url + "/readyz")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return is(response.StatusCode, 200)
	})
}

func (c *cluster) kubeconfigFor(t testing.TB, token string) string {
	return write(t, filepath.Join(t.TempDir(), "kubeconfig"), fmt.Sprintf(`
apiVersion: v1
kind: Config
current-context: it
clusters: [{name: it, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: it, user: {token: %q}}]
contexts: [{name: it, context: {cluster: it, user: it}}]
`, c.url, c.dir+"/apiserver.crt", token))
}

func (c *cluster) command(t testing.TB, program string, args ...string) *exec.Cmd {
	cmd := exec.Command(testenv.Program(t, program), args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.kubeconfig, "HOME="+c.dir)
	return cmd
}

func (c *cluster) kubectl(t testing.TB, args ...string) string {
	t.Helper()
	return must(output(c.command(t, "kubectl", args...)))(t)
}

// helm runs one of its commands on the chart.
func (c *cluster) helm(t testing.TB, values map[string]any, args ...string) (string, error) {
	file := write(t, filepath.Join(t.TempDir(), "values.json"), string(must(json.Marshal(values))(t)))
	return output(c.command(t, "helm", append(args, "../chart", "--namespace="+home, "--values="+file)...))
}

// calls returns what the controller has asked of the API server, as "VERB GROUP/RESOURCE", each with
// whether it was ever forbidden.
func (c *cluster) calls(t testing.TB) map[string]bool {
	calls := map[string]bool{}
	log, _ := os.ReadFile(c.dir + "/audit")
	for line := range strings.Lines(string(log)) {
		var e struct {
			Verb           string
			ObjectRef      struct{ APIGroup, Resource, Subresource string }
			ResponseStatus struct {
				Code    int
				Message string
			}
		}
		// The last line may be cut.
		if json.Unmarshal([]byte(line), &e) == nil && e.ObjectRef.Resource != "" {
			call := strings.TrimSuffix(fmt.Sprintf("%s %s/%s/%s", e.Verb, e.ObjectRef.APIGroup, e.ObjectRef.Resource, e.ObjectRef.Subresource), "/")
			calls[call] = calls[call] || e.ResponseStatus.Code == 403 && !strings.Contains(e.ResponseStatus.Message, "being terminated")
		}
	}
	if len(calls) == 0 {
		t.Error("the audit log has no call of the controller's")
	}
	return calls
}

func (c *cluster) wantNothingForbidden(t testing.TB) {
	for call, forbidden := range c.calls(t) {
		if forbidden {
			t.Errorf("the chart's RBAC forbids %s", call)
		}
	}
}
