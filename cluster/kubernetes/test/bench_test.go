package test

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

const rounds, claimsPerRound, clients = 5, 200, 16

// BenchmarkClaims has clients claim from a full pool, each waiting until its claim is ready before
// it makes the next. Rounds of the controller and of the baseline take turns.
func BenchmarkClaims(b *testing.B) {
	w := newWorld(b, nil)
	w.kiln = startStandIn(b, w.registry.Host)
	kiln, baseline := w.space(b), w.space(b)
	w.install(b, map[string]any{"namespaces": []string{kiln.name}})
	w.controller = w.startController(b, w.kiln.url)
	program := b.TempDir() + "/baseline"
	must(output(exec.Command("go", "build", "-o", program, "./baseline")))(b)
	startDaemon(b, []string{"KUBECONFIG=" + w.kubeconfigFor(b, w.kubectl(b, "create", "token", "kiln-controller", "--namespace="+home))}, program, baseline.name)
	baseline.kubectl("create", "rolebinding", "baseline", "--clusterrole=cluster-admin", "--serviceaccount="+home+":kiln-controller")

	samples := map[*space]*sample{kiln: {}, baseline: {}}
	for s := range samples {
		s.pool("p", claimsPerRound, plainPod)
	}
	awaitFull := func() {
		eventually(b, func() error {
			pools := kiln.kilnPools()
			return is(len(pools) == 1 && pools[0].Ready == claimsPerRound, true)
		})
	}
	awaitFull()
	var refilling time.Duration
	for round := range rounds + 1 {
		if round == 1 { // the first warms both up
			samples, refilling = map[*space]*sample{kiln: {}, baseline: {}}, 0
		}
		for _, s := range []*space{baseline, kiln} {
			time.Sleep(4 * time.Second) // until what follows a round is over
			s.measure(round, samples[s])
		}
		ended := time.Now()
		awaitFull()
		refilling += time.Since(ended)
	}
	b.ReportMetric(refilling.Seconds()/rounds, "refill-s")
	w.controller.hold(syscall.SIGKILL)
	if pool := kiln.kilnPools()[0]; pool.Misses > 0 {
		b.Errorf("%d claims missed the pool", pool.Misses)
	}
	ours, floor := samples[kiln], samples[baseline]
	for name, s := range map[string]*sample{"kiln": ours, "baseline": floor} {
		b.ReportMetric(s.rate(), name+"-claims/s")
		b.ReportMetric(s.p90(), name+"-p90-ms")
		b.ReportMetric(s.writes/float64(len(s.waits)), name+"-writes/claim")
	}
	b.ReportMetric(floor.rate()/ours.rate(), "rate-ratio")
	b.ReportMetric(ours.p90()/floor.p90(), "p90-ratio")
	b.ReportMetric(0, "ns/op")
}

type sample struct {
	waits  []time.Duration
	took   time.Duration
	writes float64
}

func (s *sample) rate() float64 { return float64(len(s.waits)) / s.took.Seconds() }

func (s *sample) p90() float64 {
	return slices.Sorted(slices.Values(s.waits))[len(s.waits)*9/10].Seconds() * 1000
}

func (s *space) measure(round int, into *sample) {
	var list extensions.SandboxClaimList
	check(s.t, s.List(background, &list, client.InNamespace(s.name), client.Limit(1)))
	changes := must(s.Watch(background, &list, client.InNamespace(s.name), &client.ListOptions{Raw: &metav1.ListOptions{ResourceVersion: list.ResourceVersion}}))(s.t)
	defer changes.Stop()
	var waiting sync.Map
	go func() {
		for change := range changes.ResultChan() {
			if c, ok := change.Object.(*extensions.SandboxClaim); ok && meta.IsStatusConditionTrue(c.Status.Conditions, "Ready") {
				if ready, ok := waiting.LoadAndDelete(c.Name); ok {
					close(ready.(chan struct{}))
				}
			}
		}
	}()
	var claiming sync.WaitGroup
	var next atomic.Int64
	waits, writes, began := make([]time.Duration, claimsPerRound), s.writes(), time.Now()
	for range clients {
		claiming.Go(func() {
			for i := next.Add(1) - 1; i < claimsPerRound; i = next.Add(1) - 1 {
				c, ready, asked := &extensions.SandboxClaim{}, make(chan struct{}), time.Now()
				c.Namespace, c.Name, c.Spec.WarmPoolRef.Name = s.name, fmt.Sprint("c", round, "-", i), "p"
				waiting.Store(c.Name, ready)
				if err := s.Create(background, c); err != nil {
					s.t.Error(err)
					return
				}
				select {
				case <-ready:
					waits[i] = time.Since(asked)
				case <-time.After(patience):
					s.t.Errorf("%s is not ready", c.Name)
					return
				}
			}
		})
	}
	claiming.Wait()
	into.took += time.Since(began)
	into.waits, into.writes = append(into.waits, waits...), into.writes+s.writes()-writes
}

var writeCount = regexp.MustCompile(`(?m)^apiserver_request_total\{.*resource="(?:sandboxes|sandboxclaims|events)".*verb="(?:POST|PUT|PATCH)".*\} (.*)`)

// writes is the API server's own count, of those that failed too.
func (s *space) writes() (total float64) {
	for _, match := range writeCount.FindAllStringSubmatch(s.kubectl("get", "--raw=/metrics"), -1) {
		total += must(strconv.ParseFloat(match[1], 64))(s.t)
	}
	return total
}

// startStandIn starts the node of `make bench-host`, whose VMM is a native process with no guest.
func startStandIn(t testing.TB, registry string) *node {
	dir, listen := t.TempDir(), local(freePort(t))
	for program, source := range map[string]string{"node": "node", "firecracker": "standin"} {
		must(output(exec.Command("go", "-C", checkout, "build", "-ldflags=-s -w", "-o", dir+"/"+program, "./test/hostbench/"+source)))(t)
	}
	check(t, os.Symlink("firecracker", dir+"/jailer"))
	cmd := exec.Command(dir+"/node", write(t, dir+"/node.toml", fmt.Sprintf(`
data_dir = %q
firecracker = %q
guest = %q
listen = %q
operator_key_sha256 = %q
[admission]
cpu_overcommit = 10000
memory_overcommit = 10000
disk_overcommit = 10000
[registries.%q]
`, testenv.XFS(t, 512<<30)+"/data", dir+"/firecracker", binary("kiln-guest"), listen, operatorHash, registry)))
	cmd.Stderr = must(os.Create(dir + "/log"))(t)
	stop, said := must(cmd.StdinPipe())(t), must(cmd.StdoutPipe())(t)
	check(t, cmd.Start())
	must(bufio.NewReader(said).ReadString('\n'))(t)
	n := &node{url: "http://" + listen, Client: must(api.NewClient("http://"+listen, operatorKey))(t)}
	t.Cleanup(func() {
		n.deleteAll(t)
		check(t, errors.Join(stop.Close(), cmd.Wait()))
	})
	return n
}
