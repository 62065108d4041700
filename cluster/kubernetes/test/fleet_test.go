package test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
)

var seed = flag.Uint64("seed", 1, "of the faults and the work in TestKillsAndOutages")

// balance puts the nodes behind one address. created is called between a create and its answer,
// which is lost if that returns an error.
func balance(t *testing.T, nodes []*node, created func() error) string {
	var turn atomic.Int64
	server := httptest.NewServer(&httputil.ReverseProxy{
		FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(r *httputil.ProxyRequest) {
			n := nodes[int(turn.Add(1))%len(nodes)]
			if n.signal(0) != nil {
				n = nodes[int(turn.Add(1))%len(nodes)]
			}
			target, _ := url.Parse(n.url)
			r.SetURL(target)
		},
		ModifyResponse: func(r *http.Response) error {
			if r.Request.Method == http.MethodPost && r.Request.URL.Path == "/v1/sandboxes" && r.StatusCode < 300 {
				return created()
			}
			return nil
		},
	})
	t.Cleanup(server.Close)
	return server.URL
}

func TestKillsAndOutages(t *testing.T) {
	long(t)
	w := newWorld(t, nil)
	nodes, store := startFleet(t, w.registry.Host)
	w.kiln = nodes[0]
	s := w.space(t)
	w.install(t, map[string]any{"namespaces": []string{s.name}})

	var controllers []*controller
	var faulty atomic.Bool
	var creates atomic.Int64
	killControllers := func() {
		for _, c := range controllers {
			_ = c.signal(syscall.SIGKILL)
		}
	}
	address := balance(t, nodes, func() error {
		if faulty.Load() && creates.Add(1)%5 == 1 {
			killControllers()
			return errors.New("killed at the worst moment")
		}
		return nil
	})
	controllers = append(controllers, w.startController(t, address, "--lease=3s"), w.startController(t, address, "--lease=3s"))
	w.controller = controllers[0]

	s.pool("p", 0, plainPod)
	steady := s.claim("steady", `warmPoolRef: {name: p}`)
	for _, c := range controllers {
		w.controller = c
		equal(t, "a command through each replica", s.sh("steady", "echo hello"), "hello")
	}
	s.sh("steady", "("+counter+") >/dev/null 2>&1 &")
	count := s.wantCounting("steady", 0)
	w.wantNothingForbidden(t) // an API server that restarts forbids much, until it has read the roles
	foreign := must(s.tenant.CreateSandbox(background, api.CreateRequest{Template: steady.Template}))(t)

	var owner *node
	for _, n := range nodes {
		if n.await(t) == steady.Node {
			owner = n
		}
	}
	record := filepath.Join(store, "tenants", "k8s-"+s.name, "owners", steady.ID)
	eventually(t, func() error {
		_, err := os.Stat(record)
		return err
	})
	owner.hold(syscall.SIGKILL)
	s.await("SandboxClaim", "steady", "Ready=Unknown/PodStateUnknown")
	// A node can also die before the store has heard of its sandbox. The others then find none.
	aside := t.TempDir() + "/record"
	check(t, os.Rename(record, aside))
	eventually(t, func() error {
		s.kubectl("annotate", "--overwrite", "sandbox/steady", "nudge="+fmt.Sprint(time.Now().UnixNano()))
		return is(s.await("Sandbox", "steady", "Ready=Unknown"), "its node, "+steady.Node+", does not answer")
	})
	check(t, os.Rename(aside, record))
	owner.release()
	equal(t, "the sandbox after its node's outage", s.ready("steady").ID, steady.ID)

	running, stop := context.WithTimeout(t.Context(), 2*time.Minute)
	defer stop()
	var busy sync.WaitGroup
	made := map[string]map[string]bool{} // the sandboxes that Kiln was seen to have, by UID
	look := func(ctx context.Context, n *node) (byID map[string]api.Sandbox, err error) {
		byID = map[string]api.Sandbox{}
		for box, listErr := range n.AsTenant("k8s-"+s.name).Sandboxes(ctx, api.ListOptions{}) {
			if err = listErr; err == nil {
				uid := box.Labels["kilnvm.github.io/uid"]
				if byID[box.ID] = box; made[uid] == nil {
					made[uid] = map[string]bool{}
				}
				made[uid][box.ID] = true
			}
		}
		return byID, err
	}
	busy.Go(func() {
		for i := 0; running.Err() == nil; i++ {
			ctx, cancel := context.WithTimeout(running, time.Second)
			_, _ = look(ctx, nodes[i%2])
			cancel()
			time.Sleep(100 * time.Millisecond)
		}
	})
	busy.Go(func() { s.churn(running, rand.New(rand.NewPCG(*seed, 1))) })
	faulty.Store(true)
	faults := map[string]int{}
	for random := rand.New(rand.NewPCG(*seed, 2)); running.Err() == nil; {
		time.Sleep(time.Duration(4+random.IntN(8)) * time.Second)
		outage := time.Duration(1+random.IntN(8)) * time.Second
		leader := controllers[random.IntN(2)]
		// Each kind comes once, and then any.
		switch kind := []int{len(faults), random.IntN(4)}[len(faults)/4]; kind {
		case 0:
			killControllers()
			faults["kills"]++
		case 1:
			w.apiServer.hold(syscall.SIGKILL)
			time.Sleep(outage / 2)
			w.apiServer.release()
			w.awaitAPIServer(t)
			faults["outages of the API server"]++
		case 2:
			n := nodes[random.IntN(2)]
			n.hold(syscall.SIGKILL)
			time.Sleep(outage)
			n.release()
			faults["outages of a node"]++
		case 3: // it wakes in the belief that it leads
			_ = leader.signal(syscall.SIGSTOP)
			time.Sleep(outage + 3*time.Second)
			_ = leader.signal(syscall.SIGCONT)
			faults["freezes"]++
		}
	}
	busy.Wait()
	faulty.Store(false)

	eventually(t, func() error {
		var claims extensions.SandboxClaimList
		var sandboxes agents.SandboxList
		boxes, err := look(background, nodes[0])
		if err := errors.Join(err, s.List(background, &claims), s.List(background, &sandboxes)); err != nil {
			return err
		}
		want, claimed := []string{foreign.ID}, 0
		for _, sandbox := range sandboxes.Items {
			state := map[agents.SandboxOperatingMode]api.State{"Running": api.StateRunning, "Suspended": api.StatePaused}[sandbox.Spec.OperatingMode]
			claimed += len(sandbox.OwnerReferences)
			if state == api.StatePaused && idOf(&sandbox) == "" && made[string(sandbox.UID)] == nil {
				continue // it was suspended before it had started
			}
			if box := boxes[idOf(&sandbox)]; sandbox.DeletionTimestamp != nil || box.State != state || box.Labels["kilnvm.github.io/uid"] != string(sandbox.UID) {
				return fmt.Errorf("%s has %+v, and Kiln has %+v", sandbox.Name, sandbox.Status, box)
			}
			want = append(want, idOf(&sandbox))
		}
		return errors.Join(is(slices.Sorted(maps.Keys(boxes)), slices.Sorted(slices.Values(want))), is(claimed, len(claims.Items)))
	})
	for uid, ids := range made {
		equal(t, "the sandboxes that were made for "+uid, len(ids), 1)
	}
	s.wantCounting("steady", count)
	t.Logf("%d sandboxes, %d kills between a create and its answer, and %v", len(made), (creates.Load()+4)/5, faults)
}

// churn makes, suspends, resumes and deletes a few claims and Sandboxes. Any call may fail.
func (s *space) churn(ctx context.Context, random *rand.Rand) {
	for ; ctx.Err() == nil; time.Sleep(400 * time.Millisecond) {
		number := random.IntN(8)
		o := s.object("SandboxClaim", fmt.Sprint("c", number), `{spec: {warmPoolRef: {name: p}}}`)
		if number > 5 {
			o = s.object("Sandbox", fmt.Sprint("c", number), `{spec: {`+plainPod+`}}`)
		}
		switch step := random.IntN(10); {
		case step < 5:
			_ = s.Create(ctx, o)
		case step < 8:
			_ = s.Delete(ctx, o)
		default:
			patch := fmt.Appendf(nil, `{"spec": {"operatingMode": %q}}`, []string{"Running", "Suspended"}[step-8])
			_ = s.Patch(ctx, s.object("Sandbox", o.GetName(), "{}"), client.RawPatch(types.MergePatchType, patch))
		}
	}
}

func TestKubectlDrain(t *testing.T) {
	long(t)
	w := newWorld(t, withNodes(""))
	nodes, _ := startFleet(t, w.registry.Host)
	w.kiln = nodes[0]
	machineOf := map[string]string{}
	for i, name := range []string{"a", "b"} {
		check(t, w.Create(background, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}))
		machineOf[nodes[i].await(t)] = name
	}
	w.controller = w.startController(t, balance(t, nodes, func() error { return nil }))
	// startGuards does what a kubelet would, and returns their machines.
	startGuards := func() (machines []string) {
		var guards corev1.PodList
		check(t, w.List(background, &guards, client.InNamespace(home)))
		for _, guard := range guards.Items {
			guard.Status = corev1.PodStatus{Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}}
			if w.Status().Update(background, &guard) == nil {
				machines = append(machines, guard.Spec.NodeName)
			}
		}
		return slices.Sorted(slices.Values(machines))
	}
	eventually(t, func() error { return is(startGuards(), "[a b]") })

	s := w.space(t)
	s.pool("p", 2, plainPod)
	s.awaitPool("p", 2)
	box := s.claim("a", `warmPoolRef: {name: p}`)
	s.sh("a", "("+counter+") >/dev/null 2>&1 &")
	count, first := s.wantCounting("a", 0), machineOf[box.Node]
	drain := func(machine string, timeout time.Duration) error {
		_, err := output(w.command(t, "kubectl", "drain", machine, "--ignore-daemonsets", "--timeout="+timeout.String()))
		return err
	}

	check(t, drain(first, patience))
	moved := s.box("a")
	if second := machineOf[moved.Node]; moved.ID != box.ID || second == first {
		t.Fatalf("after the drain of %s, the sandbox is %+v", first, moved)
	} else if err := drain(second, 15*time.Second); err == nil {
		t.Fatal("the last machine was drained, with nowhere for its sandbox to go")
	}
	eventually(t, func() error { return is(s.sandbox("a").Status.NodeName, moved.Node) })
	s.ready("a")
	count = s.wantCounting("a", count)

	w.kubectl(t, "uncordon", first)
	check(t, drain(machineOf[moved.Node], patience))
	equal(t, "its node at last", s.ready("a").Node, box.Node)
	s.wantCounting("a", count)
	eventually(t, func() error { return is(startGuards(), "["+first+"]") })
	s.awaitPool("p", 2)
	w.wantNothingForbidden(t)
}
