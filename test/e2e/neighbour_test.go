package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/vmm/qemu"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/probe"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

// One tenant makes each of the noises in turn. All the other's calls must succeed meanwhile,
// and its files and its process come through whole.
func TestNoisyNeighbour(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	h := newSmallHost(t)
	quiet := h.moveIn(t)
	for _, noise := range noises {
		t.Run(noise.name, func(t *testing.T) {
			start := time.Now()
			noise.make(t, h, h.noisyTenant(t))
			t.Logf("the noise is at its height after %v", time.Since(start).Round(time.Second))
			for range 2 {
				quiet.work(t)
			}
			if noise.also != nil {
				noise.also(t, quiet)
			}
			quiet.wantWhole(t)
			if threads := numberOf(t, h.process.Process.Pid, "Threads"); threads > 100 {
				t.Errorf("the node has %d threads", threads)
			}
		})
	}
	quiet.wantWhole(t)
}

// BenchmarkNoisyNeighbour times the quiet tenant's exec and create under each noise, and just
// before it. It reports the ratios of the medians.
func BenchmarkNoisyNeighbour(b *testing.B) {
	h := newSmallHost(b)
	quiet := h.moveIn(b)
	quiet.time(b, &timings{}) // the first of each is slow
	for _, noise := range noises {
		b.Run(noise.name, func(b *testing.B) {
			var calm, loud timings
			for range 5 {
				quiet.time(b, &calm)
			}
			noise.make(b, h, h.noisyTenant(b))
			for b.Loop() {
				quiet.time(b, &loud)
			}
			for call, times := range map[string][2][]time.Duration{"exec": {calm.exec, loud.exec}, "create": {calm.create, loud.create}} {
				b.ReportMetric(middle(times[0])*1000, "quiet-"+call+"-ms")
				b.ReportMetric(middle(times[1])/middle(times[0]), call+"/quiet")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

type timings struct{ exec, create []time.Duration }

// middle is the median, in seconds.
func middle(times []time.Duration) float64 {
	return slices.Sorted(slices.Values(times))[len(times)/2].Seconds()
}

// A smallHost is a node in a world, with so little of everything that a few small guests can
// use it up. Its admission and its limits are at their defaults.
type smallHost struct {
	*world
	*testNode
	// capped is the cgroup whose memory the node counts.
	capped cgroup.Group
	// near reaches the node from the quiet tenant's address, and far from the noisy one's.
	near, far outsider
}

// An outsider calls a node from an address on the node's own loopback.
type outsider struct {
	*http.Transport
	url string
}

const (
	// smallHostFiles leaves all sandboxes together 512 egress connections.
	smallHostFiles = 4096
	// noisyTemplate is published, and has busybox and the probe.
	noisyTemplate = "noisy"
)

// smallHostSize is less on Firecracker. QEMU takes far more for each guest, and guests in the lab
// touch only a few MiB a second.
func smallHostSize() (memory, disk int64) {
	if vmmtest.VMM() == qemu.Name {
		return 1536 << 20, 4 << 30
	}
	return 512 << 20, 2 << 30
}

func newSmallHost(t testing.TB) *smallHost {
	memory, diskSize := smallHostSize()
	w, disk := newWorld(t), testenv.XFS(t, diskSize)
	n := w.newNode(t, privateStore+fmt.Sprintf("[admission]\nmemory = '%d'\n", memory))
	n.dataDir = filepath.Join(disk, "data")
	inWorld := n.wrapper
	group := cgroup.Group(n.cgroups()[0])
	if n.wrapper = nil; !hasCgroupV2() {
		group = capWithCgroupV1(t, n, memory)
	}
	n.wrapper = slices.Concat(n.wrapper, inWorld, []string{"prlimit", fmt.Sprint("--nofile=", smallHostFiles)})
	n.start(t)
	n.publishBusybox(t)
	layer := append(vmmtest.BusyboxLayer(t), testimage.HostFile(probe.Path[1:], probeProgram(t)))
	must(n.bake(t, api.BuildRequest{Name: noisyTemplate, Publish: true, Size: api.Size{MemoryBytes: 192 << 20}}, testimage.New(layer).Layout(t)))(t)

	from := func(address string) outsider {
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(address)}}
		transport := &http.Transport{DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = w.host.do(func() (err error) {
				conn, err = dialer.DialContext(ctx, network, address)
				return err
			})
			return conn, err
		}}
		t.Cleanup(transport.CloseIdleConnections)
		return outsider{transport, n.url}
	}
	return &smallHost{w, n, group, from("127.0.0.1"), from("127.0.0.2")}
}

// noisyTenant lasts until the test ends.
func (h *smallHost) noisyTenant(t testing.TB) customer {
	noisy := h.customer(t, "noisy", api.Quota{})
	noisy.Client = must(api.NewClient(noisy.url, noisy.key, api.WithHTTPClient(&http.Client{Transport: h.far.Transport})))(t)
	return noisy
}

func hasCgroupV2() bool {
	_, err := os.Stat("/sys/fs/cgroup/cgroup.controllers")
	return err == nil
}

// fetch makes a request with no key, and with headers given as name, value.
func (o outsider) fetch(ctx context.Context, path string, headers ...string) (status int, body string, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, o.url+path, nil)
	if err != nil {
		return 0, "", err
	}
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := o.RoundTrip(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	return response.StatusCode, string(content), err
}

// linkToRead is the path by which an E2B SDK has a file read.
func linkToRead(path, agentToken string) string {
	return "/files?" + signedLink(agentToken, "read", path, time.Now().Add(time.Hour)).Encode()
}

// A quietTenant has one sandbox that lasts. It counts, keeps files, and serves them on port 80.
type quietTenant struct {
	customer
	host  *smallHost
	home  box
	grant *api.IngressGrant

	sums    string // as sha256sum prints them
	counted int
}

// quietSite answers with the name that it was asked by.
const quietSite = "203.0.113.10"

func (h *smallHost) moveIn(t testing.TB) *quietTenant {
	site := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.Host) })}
	listener := h.listen(t, quietSite+":80")
	go func() { _ = site.Serve(listener) }()

	q := &quietTenant{customer: h.customer(t, "quiet", api.Quota{}), host: h}
	q.home = q.create(t, api.CreateRequest{})
	q.grant = must(q.Ingress(t.Context(), q.home.ID, api.IngressRequest{}))(t)
	q.home.sh("mkdir /kept; : >/count; httpd -h /kept")
	q.home.start(api.ExecRequest{Shell: "while echo $((count += 1)) >>/count; do sleep 1; done"})
	return q
}

// work makes each kind of call, and repeats none that fails.
func (q *quietTenant) work(t testing.TB) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	home, name, content := q.home.in(t), strings.ToLower(rand.Text()), make([]byte, 256<<10)
	rand.Read(content)
	path := "/kept/" + name
	check(t, q.WriteFile(ctx, home.ID, path, bytes.NewReader(content)))
	home.sh("sync")
	q.sums += fmt.Sprintf("%x  %s\n", sha256.Sum256(content), path)

	wantContent := func(how, path string, headers ...string) {
		t.Helper()
		if status, body, err := q.host.near.fetch(ctx, path, headers...); err != nil || body != string(content) {
			t.Errorf("%s gave %d, %v: %.300q", how, status, err, body)
		}
	}
	wantContent("a signed link", linkToRead(path, q.grant.AgentToken))
	wantContent("a port", "/"+name, api.SandboxHeader, home.ID, api.PortHeader, "80", api.TokenHeader, q.grant.Token)

	q.host.resolve(name+".test", quietSite)
	home.expect("wget -qO- http://"+name+".test/", name+".test")

	brief := q.create(t, api.CreateRequest{})
	brief.startKeeper(name)
	brief.cycle()
	brief.expect(askKeeper, name)
	brief.delete()
	equal(t, "the sandboxes listed", len(must(q.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes), 1)
}

// wantWhole reads the files from the disk, and waits for the count to go on with no gap.
func (q *quietTenant) wantWhole(t testing.TB) {
	t.Helper()
	home := q.home.in(t)
	if q.sums != "" {
		home.sh("echo 3 >/proc/sys/vm/drop_caches; printf '" + q.sums + "' | sha256sum -c")
	}
	count := func() int { return must(strconv.Atoi(home.sh("awk 'NR != $0 { exit 1 } END { print NR }' /count")))(t) }
	from := count()
	if from < q.counted {
		t.Errorf("the count has gone back from %d to %d", q.counted, from)
	}
	eventually(t, func() error {
		if q.counted = count(); q.counted == from {
			return fmt.Errorf("the count stands at %d", from)
		}
		return nil
	})
}

// time adds one create and a few execs.
func (q *quietTenant) time(t testing.TB, to *timings) {
	for range 5 {
		start := time.Now()
		q.home.in(t).sh(":")
		to.exec = append(to.exec, time.Since(start))
	}
	start := time.Now()
	brief := q.create(t, api.CreateRequest{})
	to.create = append(to.create, time.Since(start))
	brief.delete()
}
