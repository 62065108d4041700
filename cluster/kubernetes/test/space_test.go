package test

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	events "k8s.io/api/events/v1"
	rbac "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/kilnvm/kiln/api"
)

var background = context.Background()

// A space is one test's namespace, and a user of it who has the chart's role for clients.
type space struct {
	*world
	t           testing.TB
	name, token string
	tenant      *api.Client
}

func (w *world) space(t testing.TB) *space {
	s := &space{world: w, t: t, name: strings.ToLower(rand.Text()[:8])}
	s.tenant = w.kiln.AsTenant("k8s-" + s.name)
	user := metav1.ObjectMeta{Namespace: s.name, Name: "user"}
	check(t, w.Create(background, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: s.name}}))
	check(t, w.Create(background, &corev1.ServiceAccount{ObjectMeta: user}))
	check(t, w.Create(background, &rbac.RoleBinding{
		ObjectMeta: user, RoleRef: rbac.RoleRef{Kind: "ClusterRole", Name: "kiln-sandbox-user"},
		Subjects: []rbac.Subject{{Kind: "ServiceAccount", Namespace: s.name, Name: "user"}},
	}))
	s.token = s.kubectl("create", "token", "user", "--duration=3h")
	return s
}

func (s *space) kubectl(args ...string) string {
	s.t.Helper()
	return s.cluster.kubectl(s.t, append(args, "--namespace="+s.name)...)
}

const small = `resources: {limits: {memory: 128Mi, ephemeral-storage: 256Mi}}`

// object reads YAML of all but a resource's kind and name. CONTAINER stands for the fields of a small one.
func (s *space) object(kind, name, text string) *unstructured.Unstructured {
	s.t.Helper()
	o := &unstructured.Unstructured{Object: map[string]any{}}
	text = strings.ReplaceAll(text, "CONTAINER", fmt.Sprintf("name: main, image: %q, %s", s.image, small))
	check(s.t, yaml.Unmarshal([]byte(strings.ReplaceAll(text, "\t", " ")), &o.Object))
	o.SetAPIVersion("v1")
	if kind == "Sandbox" {
		o.SetAPIVersion(agents.GroupVersion.String())
	} else if strings.HasPrefix(kind, "Sandbox") {
		o.SetAPIVersion(extensions.GroupVersion.String())
	}
	o.SetKind(kind)
	o.SetNamespace(s.name)
	o.SetName(name)
	return o
}

func (s *space) create(kind, name, text string) {
	s.t.Helper()
	check(s.t, s.Create(background, s.object(kind, name, text), client.FieldValidation("Strict")))
}

func (s *space) patch(kind, name, text string) {
	s.t.Helper()
	patch := asJSON(s.object(kind, name, text))
	check(s.t, s.Patch(background, s.object(kind, name, "{}"), client.RawPatch(types.MergePatchType, []byte(patch))))
}

// delete waits until the resource is gone.
func (s *space) delete(kind, name string) {
	s.t.Helper()
	check(s.t, s.Delete(background, s.object(kind, name, "{}")))
	s.awaitGone(kind, name)
}

func (s *space) awaitGone(kind, name string) {
	s.t.Helper()
	eventually(s.t, func() error {
		o := s.object(kind, name, "{}")
		if err := s.Get(background, s.key(name), o); !errors.IsNotFound(err) {
			return cmp.Or(err, fmt.Errorf("the %s %s is still there: %v", kind, name, o.Object["status"]))
		}
		return nil
	})
}

func (s *space) key(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: s.name, Name: name}
}

// pool makes a template and a pool of one name.
func (s *space) pool(name string, replicas int, spec string) {
	s.t.Helper()
	s.create("SandboxTemplate", name, "{spec: {"+spec+"}}")
	s.create("SandboxWarmPool", name, fmt.Sprintf("{spec: {replicas: %d, sandboxTemplateRef: {name: %s}}}", replicas, name))
}

const plainPod = `podTemplate: {spec: {containers: [{CONTAINER}]}}`

func (s *space) awaitPool(name string, ready int) {
	s.t.Helper()
	eventually(s.t, func() error {
		var pool extensions.SandboxWarmPool
		check(s.t, s.Get(background, s.key(name), &pool))
		if pool.Status.ObservedGeneration != pool.Generation || int(pool.Status.ReadyReplicas) != ready {
			return fmt.Errorf("the pool has %+v, after the events %s", pool.Status, s.events(name))
		}
		return nil
	})
}

// await waits for a condition, as "Ready=True" or "Ready=False/Reason", and returns its message.
func (s *space) await(kind, name, want string) (message string) {
	s.t.Helper()
	eventually(s.t, func() error {
		var read struct{ Status agents.SandboxStatus }
		o := s.object(kind, name, "{}")
		if err := s.Get(background, s.key(name), o); err != nil {
			return err
		}
		check(s.t, json.Unmarshal([]byte(asJSON(o)), &read))
		c := meta.FindStatusCondition(read.Status.Conditions, strings.Split(want, "=")[0])
		if c == nil || !strings.HasPrefix(fmt.Sprintf("%s=%s/%s", c.Type, c.Status, c.Reason), want) || c.ObservedGeneration != o.GetGeneration() {
			return fmt.Errorf("the %s %s is not %s: %+v", kind, name, want, read.Status.Conditions)
		}
		message = c.Message
		return nil
	})
	return message
}

// awaitMessage waits until a Sandbox is not ready, and says why.
func (s *space) awaitMessage(name, part string) {
	s.t.Helper()
	eventually(s.t, func() error {
		if message := s.await("Sandbox", name, "Ready=False/DependenciesNotReady"); !strings.Contains(message, part) {
			return fmt.Errorf("%q lacks %q", message, part)
		}
		return nil
	})
}

func (s *space) sandbox(name string) *agents.Sandbox {
	s.t.Helper()
	sandbox := &agents.Sandbox{}
	check(s.t, s.Get(background, s.key(name), sandbox))
	return sandbox
}

func idOf(s *agents.Sandbox) string {
	return strings.TrimPrefix(s.Status.LabelSelector, "kilnvm.github.io/sandbox=")
}

// box is a Sandbox as Kiln has it.
func (s *space) box(name string) *api.Sandbox {
	s.t.Helper()
	return must(s.tenant.GetSandbox(background, idOf(s.sandbox(name))))(s.t)
}

// ready waits for a Sandbox.
func (s *space) ready(name string) *api.Sandbox {
	s.t.Helper()
	s.await("Sandbox", name, "Ready=True/DependenciesReady")
	return s.box(name)
}

func (s *space) claim(name, spec string) *api.Sandbox {
	s.t.Helper()
	s.create("SandboxClaim", name, "{spec: {"+spec+"}}")
	s.await("SandboxClaim", name, "Ready=True")
	return s.box(name)
}

// awaitBoxes waits until the tenant has exactly these.
func (s *space) awaitBoxes(ids ...string) {
	s.t.Helper()
	eventually(s.t, func() error {
		var found []string
		for box, err := range s.tenant.Sandboxes(background, api.ListOptions{}) {
			if found = append(found, box.ID); err != nil {
				return err
			}
		}
		return is(slices.Sorted(slices.Values(found)), slices.Sorted(slices.Values(ids)))
	})
}

// events lists the reasons and notes of those about a name.
func (s *space) events(name string) (text string) {
	var list events.EventList
	check(s.t, s.List(background, &list, client.InNamespace(s.name)))
	for _, e := range list.Items {
		if e.Regarding.Name == name {
			text += e.Reason + ": " + e.Note + "\n"
		}
	}
	return text
}

func (s *space) awaitEvent(name, part string) {
	s.t.Helper()
	eventually(s.t, func() error {
		if text := s.events(name); !strings.Contains(text, part) {
			return fmt.Errorf("the events of %s lack %q:\n%s", name, part, text)
		}
		return nil
	})
}

// route sends the router a request as the namespace's user, but for the given headers.
func (s *space) route(name, request, body string, over map[string]string) (int, string) {
	s.t.Helper()
	header := map[string]string{"X-Sandbox-ID": name, "X-Sandbox-Namespace": s.name, "Authorization": "Bearer " + s.token}
	maps.Copy(header, over)
	method, path, _ := strings.Cut(request, " ")
	status, answer, err := s.controller.call(method, s.controller.router+path, header, body)
	check(s.t, err)
	return status, answer
}

// sh runs a script through the router, which must succeed.
func (s *space) sh(name, script string) string {
	s.t.Helper()
	var result struct {
		Stdout   string
		ExitCode int `json:"exit_code"`
	}
	status, answer := s.route(name, "POST /execute", asJSON(map[string]string{"command": script}), nil)
	if status != http.StatusOK || json.Unmarshal([]byte(answer), &result) != nil || result.ExitCode != 0 {
		s.t.Fatalf("%s gave %d %s", script, status, answer)
	}
	return strings.TrimSpace(result.Stdout)
}

// counter is a command that keeps its count only in its memory.
const counter = `i=0; while :; do i=$((i+1)); echo $i >>/run/count; sleep 0.2; done`

// wantCounting waits for the next number, and checks that none before it is missing or repeated.
func (s *space) wantCounting(name string, after int) (now int) {
	s.t.Helper()
	now = must(strconv.Atoi(s.sh(name, `touch /run/count; n=$(wc -l </run/count); until [ $(wc -l </run/count) -gt $n ]; do sleep 0.2; done
		awk '$1 != NR { exit 1 } END { print NR }' /run/count`)))(s.t)
	if now <= after {
		s.t.Errorf("the counter is at %d, and was at %d", now, after)
	}
	return now
}
