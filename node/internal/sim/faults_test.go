package sim

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node"
)

func (w *world) pause(h *host, id string) {
	w.t.Helper()
	_, err := h.api().Pause(w.ctx(), id, api.PauseRequest{Wait: api.DurabilityStored})
	w.must(err)
}

func (w *world) resume(h *host, id string) *api.Sandbox {
	w.t.Helper()
	s, err := h.itself().Resume(w.ctx(), id, api.ResumeRequest{})
	w.must(err)
	return s
}

func (w *world) checkpoint(h *host, id, name string) {
	w.t.Helper()
	_, err := h.api().CreateCheckpoint(w.ctx(), id, api.CheckpointRequest{Name: name, Wait: api.DurabilityStored})
	w.must(err)
}

// TestAnAcknowledgedChangeOutlivesItsNode kills a node at its answer, and looks at the
// sandbox on another: one that was paused and stored, or one that recovers.
func TestAnAcknowledgedChangeOutlivesItsNode(t *testing.T) {
	// Each change returns the check that it holds.
	changes := map[string]func(w *world, a, b *host, id string) func(){
		"egress": func(w *world, a, b *host, id string) func() {
			_, err := a.api().UpdateSandbox(w.ctx(), id, api.UpdateRequest{Access: api.Access{Egress: &api.EgressPolicy{Mode: api.EgressClosed}}})
			w.must(err)
			return func() {
				if s := w.resume(b, id); s.Egress.Mode != api.EgressClosed {
					w.failf("the egress is %s again", s.Egress.Mode)
				}
			}
		},
		"token": func(w *world, a, b *host, id string) func() {
			rotated, err := a.api().Ingress(w.ctx(), id, api.IngressRequest{Rotate: true})
			w.must(err)
			return func() {
				w.resume(b, id)
				found, err := b.api().Ingress(w.ctx(), id, api.IngressRequest{})
				if w.must(err); found.Token != rotated.Token {
					w.failf("the revoked token is back")
				}
			}
		},
		"checkpoint deletion": func(w *world, a, b *host, id string) func() {
			w.must(a.api().DeleteCheckpoint(w.ctx(), id, "first"))
			return func() {
				w.resume(b, id)
				found, err := b.api().ListCheckpoints(w.ctx(), id)
				if w.must(err); slices.ContainsFunc(found, func(c api.Checkpoint) bool { return c.Name == "first" }) {
					w.failf("the deleted checkpoint is back")
				}
			}
		},
		"rollback": func(w *world, a, b *host, id string) func() {
			s, err := a.api().Rollback(w.ctx(), id, api.RollbackRequest{Checkpoint: "first"})
			w.must(err)
			return func() {
				// One that runs and does not recover is lost with its node, and must stay so.
				if _, err := b.itself().Resume(w.ctx(), id, api.ResumeRequest{}); err == nil || s.Recover {
					if got := w.shell(b, id, "cat /f"); got != "first" {
						w.failf("the rollback is undone: the guest has %q", got)
					}
				}
			}
		},
		"delete": func(w *world, a, b *host, id string) func() {
			w.must(a.api().DeleteSandbox(w.ctx(), id))
			return func() { w.expectGone(b, id) }
		},
		"delete with the store down": func(w *world, a, b *host, id string) func() {
			a.onStore(refuse)
			if err := a.api().DeleteSandbox(w.ctx(), id); err != nil {
				return func() {
					if api.CodeOf(err) != api.CodeStoreUnavailable {
						w.failf("the delete failed with %v", err)
					}
				}
			}
			return func() { w.expectGone(b, id) }
		},
	}
	for name, change := range changes {
		for _, kind := range []string{"paused", "recovering"} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				simulate(t, pair, 1, func(w *world) {
					a, b := w.hosts[0], w.hosts[1]
					id := w.create(a, api.CreateRequest{Lifecycle: api.Lifecycle{Recover: kind == "recovering"}, Access: api.Access{Egress: &api.EgressPolicy{Mode: api.EgressOpen}}})
					for _, name := range []string{"first", "second"} {
						w.shell(a, id, "echo "+name+" >/f")
						w.checkpoint(a, id, name)
					}
					if kind == "paused" {
						w.pause(a, id)
					}
					time.Sleep(3 * time.Second)
					check := change(w, a, b, id)
					a.cutPower()
					time.Sleep(5 * lease)
					check()
				})
			})
		}
	}
}

func refuse(_ storetest.Call, fate *storetest.Fate) { fate.Outcome = storetest.Refused }

func (w *world) expectGone(h *host, id string) {
	if _, err := h.itself().Resume(w.ctx(), id, api.ResumeRequest{}); api.CodeOf(err) != api.CodeSandboxNotFound {
		w.failf("the deleted sandbox is back: its resume gives %v", err)
	}
}

// TestTheCacheMakesRoom has a disk that is above its reserve, too full for one large
// snapshot, and mostly taken by copies of what the store has.
func TestTheCacheMakesRoom(t *testing.T) {
	const large, small, reserve = 1 << 20, 200 << 10, 100 << 10
	crowded := func(t *testing.T, test func(w *world, h *host, id string, crowd func())) {
		simulate(t, lone, 1, func(w *world) {
			h := w.hosts[0]
			h.stop()
			h.adjust = func(c *node.Config) { c.Admission.DiskReserve, c.Admission.DiskOvercommit = reserve, 10_000 }
			h.start()
			h.awaitStart()
			id := w.create(h, api.CreateRequest{})
			sum := w.shell(h, id, fmt.Sprintf("head -c%d /dev/urandom >/f; md5sum /f", large))
			test(w, h, id, func() {
				for range 16 {
					other := w.create(h, api.CreateRequest{})
					w.shell(h, other, fmt.Sprintf("head -c%d /dev/urandom >/f", small))
					w.pause(h, other)
				}
				h.disk.resize(1 << 40)
				_, used := h.disk.usage()
				h.disk.resize(used + 5*reserve)
			})
			if got := w.shell(h, id, "md5sum /f"); got != sum {
				w.failf("the guest has %s, and had %s", got, sum)
			}
		})
	}
	t.Run("for a pause", func(t *testing.T) {
		crowded(t, func(w *world, h *host, id string, crowd func()) {
			crowd()
			w.pause(h, id)
			w.resume(h, id)
		})
	})
	t.Run("for a resume", func(t *testing.T) {
		crowded(t, func(w *world, h *host, id string, crowd func()) {
			w.pause(h, id)
			h.disk.resize(large) // so that the node evicts the pause
			time.Sleep(time.Minute)
			if _, used := h.disk.usage(); used > large {
				w.fatalf("a full disk still holds %d bytes", used)
			}
			h.disk.resize(0)
			crowd()
			w.resume(h, id)
		})
	})
}

// A drain's pause is on offer when its node dies, and a call that is no resume takes it.
func TestWhoeverTakesAHalfMovedSandboxResumesIt(t *testing.T) {
	for _, cutBy := range []string{"nothing", "the store", "a crash"} {
		t.Run("cut short by "+cutBy, func(t *testing.T) {
			simulate(t, pair, 1, func(w *world) {
				b, id := w.hosts[1], w.halfMove(w.hosts[0])
				var taken atomic.Bool
				b.onStore(func(call storetest.Call, fate *storetest.Fate) {
					if taken.Load() {
						fate.Outcome = storetest.Refused
					} else if cutBy != "nothing" && call.Method == "PutIf" && strings.Contains(call.Key, "/owners/") {
						fate.Outcome = storetest.Unanswered
						taken.Store(true)
					}
				})
				if _, err := b.itself().UpdateSandbox(w.ctx(), id, api.UpdateRequest{}); (err == nil) != (cutBy == "nothing") {
					w.fatalf("the update gave %v", err)
				}
				if b.onStore(nil); cutBy == "a crash" {
					b.crash()
					b.start()
					b.awaitStart()
				}
				w.awaitRunning(b, id)
			})
		})
	}
}

// halfMove creates a sandbox, and cuts its host's power once a drain has put it on offer.
func (w *world) halfMove(h *host) (id string) {
	id = w.create(h, api.CreateRequest{})
	var paused atomic.Bool
	offered, stop := context.WithCancel(w.ctx())
	defer stop()
	w.onPoint(func(p crashpoint.Point) {
		if p == crashpoint.PauseCommitted {
			paused.Store(true)
		} else if p == crashpoint.UploadPublished && paused.Load() {
			stop()
		}
	})
	drained := make(chan error)
	go func() { drained <- h.api().Drain(w.ctx(), h.id, nil) }()
	<-offered.Done()
	if h.cutPower(); <-drained == nil {
		w.fatalf("the drain was not cut short")
	}
	return id
}

func (w *world) awaitRunning(h *host, id string) {
	w.t.Helper()
	w.eventually("the sandbox to run", 2*time.Minute, func() error {
		s, err := h.api().GetSandbox(w.ctx(), id)
		if err == nil && s.State != api.StateRunning {
			return fmt.Errorf("it is %s", s.State)
		}
		return err
	})
}

// A rescuer has written the ownership record and made no copy, and the former owner returns.
func TestARescueThatIsCutShortIsFinished(t *testing.T) {
	for _, by := range []string{"a crash", "the store"} {
		t.Run("by "+by, func(t *testing.T) {
			simulate(t, pair, 1, func(w *world) {
				a, b := w.hosts[0], w.hosts[1]
				id := w.create(a, api.CreateRequest{Lifecycle: api.Lifecycle{Recover: true}})
				w.shell(a, id, "echo kept >/f")
				w.checkpoint(a, id, "c")
				taken, stop := context.WithCancel(w.ctx())
				defer stop()
				b.onStore(func(call storetest.Call, fate *storetest.Fate) {
					if taken.Err() != nil {
						fate.Outcome = storetest.Refused
					} else if call.Method == "PutIf" && strings.Contains(call.Key, "/owners/") {
						fate.Out, fate.Outcome = 0, storetest.Unanswered
						stop()
					}
				})
				a.cutPower()
				<-taken.Done()
				if time.Sleep(time.Second); by == "a crash" {
					b.crash()
				}
				a.start()
				time.Sleep(lease)
				b.onStore(nil)
				b.start()
				w.awaitReady()
				w.awaitRunning(b, id)
				if got := w.shell(a, id, "cat /f"); got != "kept" {
					w.failf("the guest has %q", got)
				}
			})
		})
	}
}

func TestAResumeOutlastsAnImpatientClient(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		a, b := w.hosts[0], w.hosts[1]
		id := w.create(a, api.CreateRequest{})
		sum := w.shell(a, id, "head -c200000 /dev/urandom >/f; md5sum /f")
		w.pause(a, id)
		a.stop()
		b.onStore(func(call storetest.Call, fate *storetest.Fate) {
			if call.Method == "GetRange" {
				fate.Back += time.Duration(call.Bytes) * time.Second / 10_000 // so the download takes over 20 s
			}
		})
		for try := 1; ; try++ {
			_, err := b.api().Resume(w.within(8*time.Second), id, api.ResumeRequest{})
			if err == nil && try == 1 {
				w.fatalf("the download was not slow")
			} else if err == nil {
				break
			} else if try == 8 {
				w.fatalf("%d resumes of 8 s each have failed, the last with: %v", try, err)
			}
		}
		if got := w.shell(b, id, "md5sum /f"); got != sum {
			w.failf("the guest has %s, and had %s", got, sum)
		}
	})
}

func TestADeletionIsCollectedByOneNodeInOneTenant(t *testing.T) {
	simulate(t, trio, 1, func(w *world) {
		a := w.hosts[0]
		id := w.create(a, api.CreateRequest{})
		w.pause(a, id)
		for _, h := range w.hosts {
			h.onStore(func(call storetest.Call, _ *storetest.Fate) {
				ofTenants := call.Method == "List" && strings.HasPrefix(call.Key, "tenants/")
				if ofTenants && (h != a || !strings.HasPrefix(call.Key, "tenants/default/")) {
					w.failf("%s lists %s", h, call.Key)
				}
			})
		}
		w.must(a.api().DeleteSandbox(w.ctx(), id))
		w.eventually("the store to be as it was", time.Minute, func() error { return w.storeIsClean() })
		time.Sleep(time.Minute)
	})
}

func TestAMovedSandboxLeavesNoTombstone(t *testing.T) {
	for _, former := range []string{"up", "down"} {
		t.Run("its former node is "+former, func(t *testing.T) {
			simulate(t, pair, 1, func(w *world) {
				a, b := w.hosts[0], w.hosts[1]
				id := w.create(a, api.CreateRequest{})
				w.pause(a, id)
				if former == "down" {
					a.crash()
				}
				w.resume(b, id)
				w.must(b.api().DeleteSandbox(w.ctx(), id))
				time.Sleep(time.Minute)
				a.start()
				w.awaitReady()
				w.expectGone(a, id)
				w.eventually("the store to be as it was", 3*time.Hour, func() error { return w.storeIsClean() })
				w.expectGone(a, id)
			})
		})
	}
}

// storeIsClean fails if the store has anything that only a sandbox would put there, but for
// keys that contain one of spared.
func (w *world) storeIsClean(spared ...string) error {
	left := slices.DeleteFunc(w.keys(""), func(key string) bool {
		folder, _, _ := strings.Cut(key, "/")
		// docs/store.md says that these stay.
		return w.first[key] || slices.Contains([]string{"usage", "usage-sums", "probes", "sweep"}, folder) ||
			slices.ContainsFunc(spared, func(part string) bool { return strings.Contains(key, part) })
	})
	if len(left) > 0 {
		return fmt.Errorf("it still has %v", left)
	}
	return nil
}

// If the lookup waits for a mutex, this test stops the clock, and watchClock shows where.
func TestA404WaitsForNoFlush(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		h := w.hosts[0]
		flushing, flushed := make(chan struct{}), make(chan struct{})
		var first atomic.Bool
		h.onCommit(func() error {
			if !first.Swap(true) {
				close(flushing)
				<-flushed
			}
			return nil
		})
		created := make(chan error)
		go func() {
			_, err := h.api().CreateSandbox(w.ctx(), api.CreateRequest{})
			created <- err
		}()
		<-flushing
		_, err := h.api().GetSandbox(w.within(100*time.Millisecond), strings.Repeat("a", 20)+h.id)
		if close(flushed); api.CodeOf(err) != api.CodeSandboxNotFound {
			w.failf("during a flush, a lookup of no sandbox gives: %v", err)
		}
		w.must(<-created)
	})
}

func TestAnEventIsAnnouncedOnlyOnceItIsSaved(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		h := w.hosts[0]
		id := w.create(h, api.CreateRequest{})
		paused := w.create(h, api.CreateRequest{})
		_, err := h.api().CreateCheckpoint(w.ctx(), id, api.CheckpointRequest{Name: "c"})
		w.must(err)
		_, err = h.api().Pause(w.ctx(), paused, api.PauseRequest{})
		w.must(err)

		announced := func(event string) (lines []string) {
			metrics, err := h.api().Metrics(w.ctx())
			w.must(err)
			for line := range strings.Lines(w.story() + "\n" + string(metrics)) {
				if strings.Contains(line, "A: "+event) || strings.Contains(line, `type="`+event+`"`) {
					lines = append(lines, line)
				}
			}
			return lines
		}
		h.onCommit(func() error { return syscall.EIO })
		c, ctx := h.api(), w.ctx()
		for _, change := range []struct {
			event string
			make  func() error
		}{
			{api.EventCreated, func() error { return errorOf(c.CreateSandbox(ctx, api.CreateRequest{})) }},
			{api.EventUpdated, func() error { return errorOf(c.Ingress(ctx, id, api.IngressRequest{Rotate: true})) }},
			{api.EventPaused, func() error { return errorOf(c.Pause(ctx, id, api.PauseRequest{})) }},
			{api.EventResumed, func() error { return errorOf(c.Resume(ctx, paused, api.ResumeRequest{})) }},
			{api.EventCheckpointCreated, func() error { return errorOf(c.CreateCheckpoint(ctx, id, api.CheckpointRequest{})) }},
			{api.EventRolledBack, func() error { return errorOf(c.Rollback(ctx, id, api.RollbackRequest{Checkpoint: "c"})) }},
			{api.EventCheckpointDeleted, func() error { return c.DeleteCheckpoint(ctx, id, "c") }},
			{api.EventDeleted, func() error { return c.DeleteSandbox(ctx, paused) }},
		} {
			before := announced(change.event)
			if change.make() == nil {
				w.failf("a change that could not be saved was acknowledged (%s)", change.event)
			}
			if !slices.Equal(before, announced(change.event)) {
				w.failf("%s was logged or counted, and not saved", change.event)
			}
		}
		h.onCommit(nil)
		if len(announced(api.EventCreated)) != 3 {
			w.failf("two creates were announced as %q", announced(api.EventCreated))
		}
	})
}

func errorOf[T any](_ T, err error) error { return err }
