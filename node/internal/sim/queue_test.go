package sim

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testimage"
)

// withRoomFor gives each node room for so many sandboxes.
func (w *world) withRoomFor(sandboxes int) {
	w.stopNodes()
	for _, h := range w.hosts {
		h.adjust = func(c *node.Config) { c.Admission.CPUOvercommit = float64(sandboxes) / 64 }
		h.start()
	}
	w.awaitReady()
}

// tenantWith returns a client of a new tenant, who has the default template.
func (w *world) tenantWith(name string, quota api.Holdings) *api.Client {
	c := w.hosts[0].api()
	w.must(errorOf(c.CreateTenant(w.ctx(), api.CreateTenantRequest{Name: name, Quota: api.Quota{Holdings: quota}})))
	archive, err := os.Open(strings.TrimPrefix(testimage.New(testimage.Layer{testimage.File("f", "")}).Archive(w.t), "oci-archive:"))
	w.must(err)
	defer archive.Close()
	w.must(errorOf(c.BuildTemplate(w.ctx(), api.BuildRequest{Name: api.DefaultTemplate, Publish: true}, archive, nil)))
	return c.AsTenant(name)
}

func (w *world) wantWaiting(h *host, want int) {
	w.t.Helper()
	w.eventually(fmt.Sprint(want, " to wait on ", h), 3*time.Second, func() error {
		n, err := h.itself().Node(w.ctx())
		if err == nil && n.Waiting != want {
			err = fmt.Errorf("%d do", n.Waiting)
		}
		return err
	})
}

func (w *world) wantRefusal(err error, code api.Code) {
	w.t.Helper()
	if api.CodeOf(err) != code {
		w.fatalf("got %s (%v), want %s", api.CodeOf(err), err, code)
	}
}

// meanwhile makes a call that is expected to wait, and returns what waits for its error.
func (w *world) meanwhile(call func(context.Context) error) (result func() error) {
	w.t.Helper()
	done, ctx := make(chan error, 1), w.within(time.Hour)
	go func() { done <- call(ctx) }()
	select {
	case err := <-done:
		w.fatalf("the call did not wait: %v", err)
	case <-time.After(3 * time.Second):
	}
	return func() error {
		w.t.Helper()
		select {
		case err := <-done:
			return err
		case <-time.After(3 * time.Second):
			w.fatalf("the call still waits")
			return nil
		}
	}
}

// A batch is jobs that each wait for a sandbox, hold it for a while, and delete it.
type batch struct {
	*world
	jobs sync.WaitGroup

	lock          sync.Mutex
	asked, served []string
	running, most int
}

// submit returns once the job has had the time to join the queue.
func (b *batch) submit(c *api.Client, name string, request api.CreateRequest, lasts time.Duration) {
	ctx := b.within(time.Hour)
	b.asked, request.WaitForRoomSeconds = append(b.asked, name), 600
	b.jobs.Go(func() {
		s, err := c.CreateSandbox(ctx, request)
		if err != nil {
			b.failf("job %s: %v", name, err)
			return
		}
		b.lock.Lock()
		b.served, b.running, b.most = append(b.served, name), b.running+1, max(b.most, b.running+1)
		b.lock.Unlock()
		time.Sleep(lasts)
		b.lock.Lock()
		b.running--
		b.lock.Unlock()
		if err := c.DeleteSandbox(ctx, s.ID); err != nil {
			b.failf("job %s: %v", name, err)
		}
	})
	time.Sleep(200 * time.Millisecond)
}

// finish wants all to be served, none more than slack places out of its turn, and room at a time.
func (b *batch) finish(room, slack int) {
	b.t.Helper()
	b.jobs.Wait()
	for i, name := range b.asked {
		if at := slices.Index(b.served, name); at < 0 || max(at-i, i-at) > slack {
			b.fatalf("%s was not served in turn: %v", name, b.served)
		}
	}
	if b.most != room {
		b.failf("%d ran at a time, want %d", b.most, room)
	}
}

func TestAHundredCreatesAreServedInTurn(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.withRoomFor(4)
		h, b := w.hosts[0], &batch{world: w}
		for i := range 100 {
			lasts := 2 * time.Second
			if i < 4 {
				lasts = 25 * time.Second
			}
			b.submit(h.api(), fmt.Sprint(i), api.CreateRequest{}, lasts)
		}
		w.wantWaiting(h, 96)
		if metrics, err := h.api().Metrics(w.ctx()); !strings.Contains(string(metrics), "\nkiln_waiting_requests 96\n") {
			w.failf("the metrics do not show the queue: %v", err)
		}
		w.wantRefusal(errorOf(h.api().CreateSandbox(w.ctx(), api.CreateRequest{})), api.CodeNoCapacity)
		b.finish(4, 0)
		n, err := h.api().Node(w.ctx())
		if w.must(err); n.Waiting != 0 || n.Capacity.CPU.Reserved != 0 || n.Refused[api.CodeNoCapacity] != 1 {
			w.failf("afterwards the node is %+v", n)
		}
	})
}

func TestATenantDoesNotWaitBehindAnothersBacklog(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.withRoomFor(1)
		first, second, b := w.hosts[0].api(), w.tenantWith("second", api.Holdings{}), &batch{world: w}
		for _, name := range []string{"a1", "a2", "a3", "a4", "a5"} {
			b.submit(first, name, api.CreateRequest{}, 2*time.Second)
		}
		b.submit(second, "b1", api.CreateRequest{}, 2*time.Second)
		b.submit(second, "b2", api.CreateRequest{}, 2*time.Second)
		b.asked = []string{"a1", "a2", "b1", "a3", "b2", "a4", "a5"}
		b.finish(1, 0)
	})
}

func TestCreatesWaitForAQuota(t *testing.T) {
	for _, s := range []shape{lonePrivate, trio} {
		simulate(t, s, 1, func(w *world) {
			bounded, b := w.tenantWith("bounded", api.Holdings{Running: 2}), &batch{world: w}
			time.Sleep(10 * time.Second) // for every node to hear of it
			for i := range 8 {
				b.submit(bounded, fmt.Sprint(i), api.CreateRequest{}, 3*time.Second)
			}
			w.create(w.hosts[0], api.CreateRequest{}) // for another tenant, who need not wait
			b.finish(2, 1)
		})
	}
}

func TestWhatCouldNeverFitDoesNotWait(t *testing.T) {
	for _, s := range []shape{lonePrivate, pair} {
		simulate(t, s, 1, func(w *world) {
			w.withRoomFor(2)
			h, bounded := w.hosts[0], w.tenantWith("bounded", api.Holdings{MemoryBytes: 1 << 20})
			id, start := w.create(h, api.CreateRequest{}), time.Now()
			w.wantRefusal(errorOf(h.api().Fork(w.ctx(), id, api.ForkRequest{Count: 3, WaitForRoomSeconds: 60})), api.CodeNoCapacity)
			w.wantRefusal(errorOf(h.api().CreateSandbox(w.ctx(), api.CreateRequest{Size: api.Size{CPUs: 3}, WaitForRoomSeconds: 60})), api.CodeNoCapacity)
			w.wantRefusal(errorOf(bounded.CreateSandbox(w.ctx(), api.CreateRequest{WaitForRoomSeconds: 60})), api.CodeQuotaExceeded)
			if took := time.Since(start); took > 5*time.Second {
				w.failf("the refusals took %v", took)
			}
		})
	}
}

// starts are the calls that need room for a paused sandbox with a checkpoint, or for its copy.
var starts = map[string]func(ctx context.Context, c *api.Client, id string) error{
	"resume": func(ctx context.Context, c *api.Client, id string) error {
		return errorOf(c.Resume(ctx, id, api.ResumeRequest{WaitForRoomSeconds: 600}))
	},
	"rollback": func(ctx context.Context, c *api.Client, id string) error {
		return errorOf(c.Rollback(ctx, id, api.RollbackRequest{Checkpoint: "first", WaitForRoomSeconds: 600}))
	},
	"fork": func(ctx context.Context, c *api.Client, id string) error {
		return errorOf(c.Fork(ctx, id, api.ForkRequest{WaitForRoomSeconds: 600}))
	},
	"wake": func(ctx context.Context, c *api.Client, id string) error {
		return errorOf(c.Exec(ctx, id, api.ExecRequest{Shell: "hostname"}))
	},
}

// pausedOnAFullNode returns a paused sandbox of the first node, and what fills each node.
func (w *world) pausedOnAFullNode() (id string, fillers []string) {
	w.withRoomFor(1)
	h := w.hosts[0]
	id = w.create(h, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}})
	w.must(errorOf(h.api().CreateCheckpoint(w.ctx(), id, api.CheckpointRequest{Name: "first"})))
	w.must(errorOf(h.api().Pause(w.ctx(), id, api.PauseRequest{})))
	for _, h := range w.hosts {
		fillers = append(fillers, w.create(h, api.CreateRequest{}))
	}
	return id, fillers
}

func TestEveryStartWaitsAndHoldsNoLock(t *testing.T) {
	for name, start := range starts {
		for _, s := range []shape{lonePrivate, pair} {
			t.Run(fmt.Sprint(name, s.nodes), func(t *testing.T) {
				simulate(t, s, 1, func(w *world) {
					id, fillers := w.pausedOnAFullNode()
					h, c := w.hosts[0], w.hosts[s.nodes-1].api()

					leaving, leave := context.WithCancel(w.ctx())
					w.meanwhile(func(context.Context) error { return start(leaving, c, id) })
					w.wantWaiting(h, 1)
					leave()
					w.wantWaiting(h, 0)

					result := w.meanwhile(func(ctx context.Context) error { return start(ctx, c, id) })
					w.must(errorOf(c.UpdateSandbox(w.within(time.Second), id, api.UpdateRequest{Labels: map[string]string{"a": "b"}})))
					w.must(c.DeleteSandbox(w.ctx(), fillers[0]))
					w.must(result())

					if name != "fork" {
						w.must(errorOf(c.Pause(w.ctx(), id, api.PauseRequest{})))
						w.create(h, api.CreateRequest{})
					}
					result = w.meanwhile(func(ctx context.Context) error { return start(ctx, c, id) })
					w.must(c.DeleteSandbox(w.within(time.Second), id))
					w.wantRefusal(result(), api.CodeSandboxNotFound)
					for _, h := range w.hosts {
						w.wantWaiting(h, 0)
					}
				})
			})
		}
	}
}

// TestAWaitLastsAsLongAsItSays sends no body, so that no deadline for reading one may cut it short.
func TestAWaitLastsAsLongAsItSays(t *testing.T) {
	for _, s := range []shape{lonePrivate, pair} {
		simulate(t, s, 1, func(w *world) {
			id, _ := w.pausedOnAFullNode()
			var calls sync.WaitGroup
			for _, path := range []string{"", "/" + id + "/resume", "/" + id + "/fork"} {
				calls.Go(func() {
					start := time.Now()
					status, header, body := w.hosts[s.nodes-1].post(w.within(time.Hour), "/v1/sandboxes"+path+"?wait_for_room_seconds=150", "")
					if took := time.Since(start).Round(time.Second); took != 150*time.Second || !strings.Contains(body, `"no_capacity"`) || header.Get("Retry-After") == "" {
						w.failf("%s after %v: %d %v %s", path, took, status, header, body)
					}
				})
			}
			calls.Wait()
		})
	}
}

// post calls a route of either dialect.
func (h *host) post(ctx context.Context, path, body string) (status int, _ http.Header, answer string) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+h.port(7070)+path, strings.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+h.key)
	response, err := h.world.http.RoundTrip(request)
	if err != nil {
		return 0, nil, err.Error()
	}
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	return response.StatusCode, response.Header, string(content)
}

func TestCallsThatWakeOneSandboxNeedRoomForOne(t *testing.T) {
	for _, s := range []shape{lonePrivate, pair} {
		simulate(t, s, 1, func(w *world) {
			id, fillers := w.pausedOnAFullNode()
			c := w.hosts[0].api()
			var results []func() error
			for range 3 {
				results = append(results, w.meanwhile(func(ctx context.Context) error { return starts["wake"](ctx, c, id) }))
			}
			w.must(c.DeleteSandbox(w.ctx(), fillers[s.nodes-1]))
			for _, result := range results {
				w.must(result())
			}
		})
	}
}

func TestAPausedSandboxGoesToTheNodeThatHasRoom(t *testing.T) {
	for _, name := range []string{"resume", "wake"} {
		for _, waits := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " ", waits), func(t *testing.T) {
				simulate(t, trio, 1, func(w *world) {
					id, fillers := w.pausedOnAFullNode()
					c := w.hosts[1].api()
					result := func() error { return starts[name](w.within(time.Second), c, id) }
					if waits {
						result = w.meanwhile(func(ctx context.Context) error { return starts[name](ctx, c, id) })
					}
					w.must(c.DeleteSandbox(w.ctx(), fillers[2]))
					w.must(result())
					s, err := c.GetSandbox(w.ctx(), id)
					if w.must(err); s.State != api.StateRunning || s.Node != w.hosts[2].id {
						w.failf("the sandbox is %s on %s", s.State, s.Node)
					}
				})
			})
		}
	}
}

func TestAWakeGoesElsewhereOnceThePauseIsStored(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		w.withRoomFor(1)
		h := w.hosts[0]
		id := w.create(h, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}})
		h.onStore(refuse)
		w.must(errorOf(h.api().Pause(w.ctx(), id, api.PauseRequest{Wait: api.DurabilityLocal})))
		w.create(h, api.CreateRequest{})
		result := w.meanwhile(func(ctx context.Context) error { return starts["wake"](ctx, h.api(), id) })
		h.onStore(nil)
		time.Sleep(20 * time.Second)
		w.must(result())
	})
}

func TestAFleetServesCreatesOnWhicheverNodeHasRoom(t *testing.T) {
	simulate(t, trio, 1, func(w *world) {
		w.withRoomFor(2)
		w.create(w.hosts[0], api.CreateRequest{}) // two that never end
		w.create(w.hosts[0], api.CreateRequest{})
		b := &batch{world: w}
		for i := range 30 {
			b.submit(w.hosts[i%3].api(), fmt.Sprint(i), api.CreateRequest{IdempotencyKey: strings.Repeat("k", i%2*i)}, 3*time.Second)
		}
		b.finish(4, 1)
		list, err := w.hosts[0].api().ListSandboxes(w.ctx(), api.ListOptions{})
		if w.must(err); len(list.Sandboxes) != 2 {
			w.failf("%d sandboxes are left, want 2", len(list.Sandboxes))
		}
	})
}

func TestACreateThatNeedsABakeWaits(t *testing.T) {
	for _, s := range []shape{lonePrivate, trio} {
		simulate(t, s, 1, func(w *world) {
			_, fillers := w.pausedOnAFullNode()
			c := w.hosts[0].api()
			for i, id := range fillers { // so that each node is once the only one with room
				var made *api.Sandbox
				result := w.meanwhile(func(ctx context.Context) (err error) {
					made, err = c.CreateSandbox(ctx, api.CreateRequest{Size: api.Size{MemoryBytes: int64(i+2) << 27}, WaitForRoomSeconds: 600})
					return err
				})
				w.must(c.DeleteSandbox(w.ctx(), id))
				time.Sleep(5 * time.Second)
				if w.must(result()); made.Node != w.hosts[i].id {
					w.failf("the sandbox is on %s", made.Node)
				}
			}
		})
	}
}

func TestARepeatMayWaitOtherwise(t *testing.T) {
	for _, s := range []shape{lonePrivate, trio} {
		simulate(t, s, 1, func(w *world) {
			_, fillers := w.pausedOnAFullNode()
			made := make([]string, 3)
			create := func(ctx context.Context, i int) error {
				created, err := w.hosts[i%s.nodes].api().CreateSandbox(ctx, api.CreateRequest{IdempotencyKey: "key", WaitForRoomSeconds: int64(100 * i)})
				if err == nil {
					made[i] = created.ID
				}
				return err
			}
			first := w.meanwhile(func(ctx context.Context) error { return create(ctx, 1) })
			second := w.meanwhile(func(ctx context.Context) error { return create(ctx, 2) })
			for _, id := range fillers {
				w.must(w.hosts[0].api().DeleteSandbox(w.ctx(), id))
			}
			w.must(first())
			w.must(second())
			if w.must(create(w.ctx(), 0)); len(slices.Compact(slices.Clone(made))) != 1 {
				w.failf("one key made %v", made)
			}
		})
	}
}

func TestAWaitOutlastsOtherNodesAndEndsWithItsOwn(t *testing.T) {
	simulate(t, trio, 1, func(w *world) {
		_, fillers := w.pausedOnAFullNode()
		a, b, c := w.hosts[0], w.hosts[1], w.hosts[2]
		create := func(ctx context.Context) error {
			return errorOf(a.api().CreateSandbox(ctx, api.CreateRequest{WaitForRoomSeconds: 600}))
		}
		result := w.meanwhile(create)
		b.crash()
		c.stop()
		c.start()
		c.awaitStart()
		time.Sleep(10 * time.Second)
		w.must(a.api().DeleteSandbox(w.ctx(), fillers[2]))
		w.must(result())

		result = w.meanwhile(create)
		go a.stop()
		w.wantRefusal(result(), api.CodeHostBusy)
		w.wantWaiting(c, 0)
	})
}

func TestE2BsRoutesWaitAndThenAnswer429(t *testing.T) {
	for _, s := range []shape{lonePrivate, pair} {
		simulate(t, s, 1, func(w *world) {
			id, fillers := w.pausedOnAFullNode()
			h := w.hosts[s.nodes-1]
			refuseAll := func() {
				var calls sync.WaitGroup
				for _, path := range []string{"/v2/sandboxes", "/v2/sandboxes/" + id + "/connect", "/sandboxes/" + id + "/resume", "/sandboxes/" + id + "/fork"} {
					calls.Go(func() {
						start := time.Now()
						status, header, body := h.post(w.within(time.Minute), path, "{}")
						if status != http.StatusTooManyRequests || !strings.Contains(body, "maximum number of concurrent") || time.Since(start).Round(10*time.Second) != 40*time.Second ||
							header.Get("Retry-After") == "" || header.Get("Should-Retry") != "false" {
							w.failf("%s after %v: %d %v %s", path, time.Since(start), status, header, body)
						}
					})
				}
				calls.Wait()
			}
			refuseAll()

			result := w.meanwhile(func(ctx context.Context) error {
				if status, _, body := h.post(ctx, "/v2/sandboxes", "{}"); status != http.StatusCreated {
					return fmt.Errorf("%d %s", status, body)
				}
				return nil
			})
			w.must(h.api().DeleteSandbox(w.ctx(), fillers[0]))
			w.must(result())

			w.withRoomFor(10)
			w.must(errorOf(h.api().UpdateTenant(w.ctx(), "default", api.UpdateTenantRequest{Quota: &api.Quota{Holdings: api.Holdings{Running: 1}}})))
			time.Sleep(10 * time.Second)
			refuseAll()
		})
	}
}
