package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/cryptotest"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testimage"
)

// A shape is a kind of world.
type shape struct {
	nodes int
	// private gives a lone node the store in its data folder.
	private bool
	// lazy gives each host a pager, and has it serve files of any size.
	lazy bool
	// cold has only the first host of a fleet start with the template's snapshot.
	cold bool
}

var (
	lonePrivate = shape{nodes: 1, private: true}
	lone        = shape{nodes: 1}
	pair        = shape{nodes: 2}
	trio        = shape{nodes: 3}
	lazyPair    = shape{nodes: 2, lazy: true}
	coldPair    = shape{nodes: 2, lazy: true, cold: true}
)

func (s shape) inFleet() bool { return s.nodes > 1 }

// A world is some hosts, their network and their store.
type world struct {
	t *testing.T
	shape
	hosts   []*host
	network *network
	store   *storetest.Memory
	clients *nic // which no partition cuts off
	http    *http.Transport
	began   time.Time
	// first has the keys that the store had before there was any sandbox.
	first map[string]bool

	mu      sync.Mutex // guards the rest
	dice    *rand.Rand
	history []string
	aliases []string // ids, each followed by its name
	atPoint func(crashpoint.Point)
}

// simulate runs a test in a world whose nodes are up, and have the default template.
func simulate(t *testing.T, s shape, seed uint64, test func(*world)) {
	t.Helper()
	from := originOf(t, shape{nodes: s.nodes, private: s.private})
	inBubble(t, s, seed, func(w *world) {
		time.Sleep(time.Minute) // past all that the origin did
		w.began, w.store = time.Now(), from.store.Clone()
		for i, h := range w.hosts {
			h.id, h.key = from.ids[i], from.keys[i]
			w.must(h.disk.restore(from.disks[i]))
			if s.cold && i > 0 {
				w.must(os.RemoveAll(filepath.Join(h.disk.dir, "snapshots")))
			}
			h.start()
		}
		for _, key := range w.keys("") {
			w.first[key] = true
		}
		w.awaitReady()
		test(w)
	})
}

func inBubble(t *testing.T, s shape, seed uint64, test func(*world)) {
	t.Helper()
	defer watchClock(t.Name())()
	cryptotest.SetGlobalRandom(t, seed)
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, shape: s, network: newNetwork(), store: &storetest.Memory{}, began: time.Now(), first: map[string]bool{}, dice: rand.New(rand.NewPCG(seed, 1))}
		w.clients = &nic{network: w.network, address: netip.MustParseAddr("127.0.1.100")}
		w.http = &http.Transport{DialContext: w.clients.dial, DisableCompression: true}
		for i := range s.nodes {
			w.hosts = append(w.hosts, newHost(w, i))
		}
		current.Store(w)
		defer w.end()
		test(w)
	})
}

// end stops all, and fails the test if a goroutine outlives that.
func (w *world) end() {
	w.stopNodes()
	for _, h := range w.hosts {
		h.killVMs()
		_ = os.RemoveAll(h.disk.dir)
	}
	w.http.CloseIdleConnections()
	time.Sleep(time.Hour)
	synctest.Wait()
	if runtime.NumGoroutine() > 5 { // the test's own
		stacks := make([]byte, 1<<20)
		for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
			if strings.Contains(stack, "synctest bubble") && !strings.Contains(stack, "synctest.") && !strings.Contains(stack, "(*world).end") {
				w.failf("a goroutine has outlived its node: %s", stack)
			}
		}
	}
	if w.t.Failed() {
		w.t.Logf("history:\n%s", w.story())
	}
}

func (w *world) stopNodes() {
	var stopping sync.WaitGroup
	for _, h := range w.hosts {
		stopping.Go(h.stop)
	}
	stopping.Wait()
}

// An origin is a world whose nodes have met, built a template and stopped.
type origin struct {
	store     *storetest.Memory
	disks     []image
	ids, keys []string
}

var origins = map[shape]*origin{}

// bulk is enough bytes to fill a frame of a pack with nothing else. The rest of a small snapshot comes
// with its manifest.
const bulk = 520 << 10

func noise(size int) string {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	return string(content)
}

func originOf(t *testing.T, s shape) *origin {
	t.Helper()
	if origins[s] != nil {
		return origins[s]
	}
	file := testimage.File("f", "")
	if s.inFleet() {
		file = testimage.File("f", noise(bulk))
	}
	archive, err := os.ReadFile(strings.TrimPrefix(testimage.New(testimage.Layer{file}).Archive(t), "oci-archive:"))
	if err != nil {
		t.Fatal(err)
	}
	o := &origin{}
	inBubble(t, s, 1<<63, func(w *world) {
		for _, h := range w.hosts {
			w.must(h.disk.restore(image{}))
			h.start()
			h.awaitStart()
		}
		w.awaitReady()
		_, err := w.hosts[0].api().BuildTemplate(w.ctx(), api.BuildRequest{Name: api.DefaultTemplate}, bytes.NewReader(archive), nil)
		w.must(err)
		for _, h := range w.hosts {
			id := w.create(h, api.CreateRequest{})
			_, err := h.api().Pause(w.ctx(), id, api.PauseRequest{})
			time.Sleep(5 * time.Second) // for a lone node to store the template
			w.must(errors.Join(err, h.api().DeleteSandbox(w.ctx(), id)))
		}
		time.Sleep(15 * time.Second)
		w.stopNodes()
		o.store = w.store
		for _, h := range w.hosts {
			im, err := whole(h.disk.dir)
			w.must(err)
			o.disks, o.ids, o.keys = append(o.disks, im), append(o.ids, h.id), append(o.keys, h.key)
		}
	})
	origins[s] = o
	return o
}

// awaitReady returns when every node shows all as ready.
func (w *world) awaitReady() {
	w.t.Helper()
	for _, h := range w.hosts {
		h.awaitStart()
	}
	w.eventually("the nodes to be ready", time.Minute, func() error {
		for _, h := range w.hosts {
			fleet, err := h.api().Cluster(w.ctx())
			if err != nil {
				return err
			}
			if len(fleet.Nodes) != w.nodes {
				return fmt.Errorf("%s knows of %d", h, len(fleet.Nodes))
			}
			for _, n := range fleet.Nodes {
				if n.State != api.NodeReady {
					return fmt.Errorf("%s shows %s as %s", h, n.ID, n.State)
				}
			}
		}
		return nil
	})
}

// eventually repeats a check until it passes, at most for a limit of fake time.
func (w *world) eventually(what string, limit time.Duration, check func() error) {
	w.t.Helper()
	for deadline, wait := time.Now().Add(limit), 100*time.Millisecond; ; wait = min(2*wait, 2*time.Second) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			w.fatalf("waited %v for %s: %v", limit, what, err)
		}
		time.Sleep(wait)
	}
}

// patience is how long a client waits for an answer.
const patience = 90 * time.Second

func (w *world) ctx() context.Context { return w.within(patience) }

func (w *world) within(limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	w.t.Cleanup(cancel)
	return ctx
}

// upTo returns a random time below limit.
func (w *world) upTo(limit time.Duration) time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Duration(w.dice.Int64N(int64(limit)))
}

func (w *world) oneIn(n int) bool { return w.upTo(time.Duration(n)) == 0 }

// reach lets time pass at a crash point, so that a crash can fall there.
func (w *world) reach(p crashpoint.Point) {
	w.mu.Lock()
	tell := w.atPoint
	w.mu.Unlock()
	if p == "" {
		return
	}
	if tell != nil {
		tell(p)
	}
	time.Sleep(time.Millisecond)
}

func (w *world) onPoint(tell func(crashpoint.Point)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.atPoint = tell
}

// keys lists the store, with no delay or fault.
func (w *world) keys(prefix string) (keys []string) {
	objects, _ := w.store.List(context.Background(), prefix)
	for _, o := range objects {
		keys = append(keys, o.Key)
	}
	return keys
}

func (w *world) logf(format string, args ...any) {
	line := fmt.Sprintf("%9.3f  ", time.Since(w.began).Seconds()) + fmt.Sprintf(format, args...)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.history = append(w.history, line)
}

func (w *world) alias(id, name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.aliases = append(w.aliases, id, name)
}

// story is the history, with short names in the place of ids.
func (w *world) story() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	story := strings.NewReplacer(w.aliases...).Replace(strings.Join(w.history, "\n"))
	for _, h := range w.hosts {
		if h.id != "" {
			story = strings.NewReplacer(" "+h.id, " "+h.name, "="+h.id, "="+h.name).Replace(story)
		}
	}
	return story
}

func (w *world) failf(format string, args ...any) {
	w.t.Helper()
	w.logf("FAILED: "+format, args...)
	w.t.Errorf(format, args...)
}

func (w *world) fatalf(format string, args ...any) {
	w.t.Helper()
	w.failf(format, args...)
	w.t.FailNow()
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.fatalf("%v", err)
	}
}

// create makes a sandbox on a host.
func (w *world) create(h *host, request api.CreateRequest) string {
	w.t.Helper()
	request.Placement.Node = api.ThisNode
	s, err := h.api().CreateSandbox(w.ctx(), request)
	w.must(err)
	return s.ID
}

// shell runs a script that must succeed.
func (w *world) shell(h *host, id, script string) string {
	w.t.Helper()
	result, err := h.api().Exec(w.ctx(), id, api.ExecRequest{Shell: script})
	w.must(err)
	if result.Code != 0 {
		w.fatalf("%s: %s", script, result.Stdout)
	}
	return strings.TrimSpace(result.Stdout)
}

// nodeLog puts what a living node logs in the history.
type nodeLog struct {
	host *host
	life context.Context
}

func (l nodeLog) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelInfo && l.life.Err() == nil
}

func (l nodeLog) Handle(_ context.Context, r slog.Record) error {
	line := r.Message
	if line == "call" || line == "gossiping" {
		return nil // the history has each call already
	}
	for a := range r.Attrs {
		if a.Key != "tenant" && a.Key != "request_id" {
			line += " " + a.String()
		}
	}
	l.host.world.logf("    %s: %s", l.host, strings.ReplaceAll(line, filepath.Dir(l.host.disk.dir), ""))
	return nil
}

func (l nodeLog) WithAttrs([]slog.Attr) slog.Handler { return l }
func (l nodeLog) WithGroup(string) slog.Handler      { return l }
