package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node"
)

// A move follows the drain of the first host, which has one sandbox.
type move struct {
	*world
	from, to *host
	id, sum  string
	// rounds counts the captures before the pause. ahead and behind are the bytes of snapshots that
	// were sent before and after it.
	rounds, ahead, behind atomic.Int64
	paused                atomic.Bool
	// atPoint and atWrite, if set, hear of what happens before the pause.
	atPoint func(crashpoint.Point)
	atWrite func(*storetest.Fate)
}

const sumOfMoved = "md5sum /dev/shm/f"

// newMove gives the sandbox so many bytes. If unstored, it is then resumed from a pause that the
// store never had, which calls for a round however small it is.
func newMove(w *world, request api.CreateRequest, bytes int, unstored bool) *move {
	w.believeInReflink(true)
	m := &move{world: w, from: w.hosts[0], to: w.hosts[1]}
	m.id = w.create(m.from, request)
	m.sum = w.shell(m.from, m.id, fmt.Sprintf("head -c%d /dev/urandom >/dev/shm/f; %s", bytes, sumOfMoved))
	if unstored {
		w.must(errorOf(m.from.api().Pause(w.ctx(), m.id, api.PauseRequest{Wait: api.DurabilityLocal})))
		w.must(m.from.api().DropCache(w.ctx(), m.id)) // and with it the VM that stands by
		w.resume(m.from, m.id)
	}
	return m
}

func (w *world) believeInReflink(reflink bool) {
	for _, h := range w.hosts {
		h.reflink = reflink
	}
	newRun(w).restartWith(func(*node.Config) {})
}

func (m *move) drain() error {
	m.onPoint(func(p crashpoint.Point) {
		if p == crashpoint.CheckpointCaptured {
			m.rounds.Add(1)
		}
		if p == crashpoint.PauseCaptured {
			m.paused.Store(true)
		}
		if m.atPoint != nil && !m.paused.Load() {
			m.atPoint(p)
		}
	})
	m.from.onStore(func(call storetest.Call, fate *storetest.Fate) {
		switch {
		case !strings.HasPrefix(call.Method, "Put") || !strings.Contains(call.Key, "/data/"):
		case m.paused.Load():
			m.behind.Add(call.Bytes)
		default:
			if m.ahead.Add(call.Bytes); m.atWrite != nil {
				m.atWrite(fate)
			}
		}
	})
	return m.from.api().Drain(m.ctx(), m.from.id, nil)
}

// expectOn checks that the sandbox is whole on a host, with no checkpoint, and that nothing is left of it once deleted.
func (m *move) expectOn(h *host) {
	m.t.Helper()
	m.onPoint(nil)
	m.awaitRunning(h, m.id)
	view, err := h.api().GetSandbox(m.ctx(), m.id)
	checkpoints, listErr := h.api().ListCheckpoints(m.ctx(), m.id)
	m.must(errors.Join(err, listErr))
	if got := m.shell(h, m.id, sumOfMoved); got != m.sum || view.Node != h.id || len(checkpoints) > 0 {
		m.failf("the sandbox is on %s with %q, not %q, and has the checkpoints %v", view.Node, got, m.sum, checkpoints)
	}
	m.must(h.api().DeleteSandbox(m.ctx(), m.id))
	m.expectNothingLeft()
}

// expectNothingLeft waits for no upload to count as abandoned.
func (m *move) expectNothingLeft() {
	m.t.Helper()
	m.eventually("the snapshots to go", time.Minute, func() error {
		for _, h := range m.hosts {
			if names := h.disk.names("snapshots"); h.up() && len(names) > 1 {
				return fmt.Errorf("%s has %v, and there is one template", h, names)
			}
		}
		return errors.Join(errorOf(chunkstore.New(m.store, nil).Collect(m.ctx())), m.storeIsClean("/owners/", "receipts/", "holdings/", "sandboxes/"))
	})
}

func TestAMoveSendsMostWhileTheSandboxRuns(t *testing.T) {
	const size = 18 << 20
	simulate(t, pair, 1, func(w *world) {
		m := newMove(w, api.CreateRequest{}, size, false)
		before, err := m.from.itself().ListSandboxes(w.ctx(), api.ListOptions{})
		w.must(err)
		w.must(errorOf(m.from.api().UpdateTenant(w.ctx(), api.DefaultTenant, api.UpdateTenantRequest{Quota: &api.Quota{Holdings: api.Holdings{StoredBytes: 1}}})))
		m.atPoint = func(p crashpoint.Point) {
			if p != crashpoint.UploadDone {
				return
			}
			w.shell(m.from, m.id, "echo meanwhile >/late")
			if checkpoints, err := m.from.api().ListCheckpoints(w.ctx(), m.id); err != nil || len(checkpoints) > 0 {
				w.failf("in a round the sandbox has the checkpoints %v (%v)", checkpoints, err)
			}
		}
		w.must(m.drain())
		if m.rounds.Load() != 2 || m.ahead.Load() < size || m.behind.Load() > size/100 {
			w.failf("%d rounds have sent %d bytes, and the pause %d", m.rounds.Load(), m.ahead.Load(), m.behind.Load())
		}
		var events []string
		for e, err := range m.from.itself().Events(w.ctx(), before.Cursor, false) {
			w.must(err)
			events = append(events, e.Type)
		}
		if want := []string{api.EventPaused, api.EventStored, api.EventMoved}; !slices.Equal(events, want) {
			w.failf("the events are %v, want %v", events, want)
		}
		if got := w.shell(m.to, m.id, "cat /late"); got != "meanwhile" {
			w.failf("what was written during a round is now %q", got)
		}
		m.expectOn(m.to)
	})
}

func TestAMoveHasOnlyTheRoundsThatPay(t *testing.T) {
	for name, c := range map[string]struct {
		bytes             int
		unstored, rewrite bool
		rounds            int64
	}{
		"little has changed":           {bytes: 1000},
		"the store lacks its origin":   {bytes: 1000, unstored: true, rounds: 1},
		"it changes as fast as it can": {bytes: 17 << 20, rewrite: true, rounds: 2},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, pair, 1, func(w *world) {
				m := newMove(w, api.CreateRequest{}, c.bytes, c.unstored)
				m.atPoint = func(p crashpoint.Point) {
					if c.rewrite && p == crashpoint.UploadDone && m.rounds.Load() == 1 {
						m.sum = w.shell(m.from, m.id, fmt.Sprintf("head -c%d /dev/urandom >/dev/shm/f; %s", c.bytes, sumOfMoved))
					}
				}
				if w.must(m.drain()); m.rounds.Load() != c.rounds {
					w.failf("there were %d rounds, want %d", m.rounds.Load(), c.rounds)
				}
				m.expectOn(m.to)
			})
		})
	}
}

func TestAFailedRoundDoesNotStopAMove(t *testing.T) {
	failCommitAfter := func(point crashpoint.Point) func(*move) {
		return func(m *move) {
			m.atPoint = func(p crashpoint.Point) {
				if p == point {
					m.from.onCommit(func() error {
						m.from.onCommit(nil)
						return syscall.EIO
					})
				}
			}
		}
	}
	for name, arrange := range map[string]func(*move){
		"the store refuses it":    func(m *move) { m.atWrite = func(f *storetest.Fate) { f.Outcome = storetest.Refused } },
		"the store's answer":      func(m *move) { m.atWrite = func(f *storetest.Fate) { f.Outcome = storetest.Unanswered } },
		"the commit before it":    failCommitAfter(crashpoint.CheckpointCaptured),
		"the commit that ends it": failCommitAfter(crashpoint.UploadDone),
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, pair, 1, func(w *world) {
				m := newMove(w, api.CreateRequest{}, 100_000, true)
				arrange(m)
				if w.must(m.drain()); m.rounds.Load() != 1 || m.behind.Load() < 100_000 {
					w.failf("after %d rounds the pause has sent %d bytes", m.rounds.Load(), m.behind.Load())
				}
				m.expectOn(m.to)
			})
		})
	}
}

// interrupt drains until a point of the first round, and then calls strike.
func (m *move) interrupt(point crashpoint.Point, strike func()) error {
	reached, reach := context.WithCancel(m.ctx())
	defer reach()
	m.atPoint = func(p crashpoint.Point) {
		if p == point && m.rounds.Load() > 0 && reached.Err() == nil {
			reach()
			time.Sleep(time.Second)
		}
	}
	drained := make(chan error)
	go func() { drained <- m.drain() }()
	if <-reached.Done(); m.rounds.Load() != 1 || m.paused.Load() {
		m.fatalf("no round has reached %s", point)
	}
	strike()
	return <-drained
}

var pointsOfARound = []crashpoint.Point{
	crashpoint.CheckpointCaptured, crashpoint.CheckpointCommitted, crashpoint.UploadChunks, crashpoint.UploadManifest, crashpoint.UploadDone, crashpoint.UploadPublished,
}

func TestARoundThatIsCutShortLeavesNothing(t *testing.T) {
	for name, test := range map[string]func(*move, crashpoint.Point){
		"a crash": func(m *move, p crashpoint.Point) {
			if m.interrupt(p, m.from.crash) == nil {
				m.fatalf("the drain was not cut short")
			}
			m.from.start()
			m.from.awaitStart()
			m.expectOn(m.from)
		},
		"a delete": func(m *move, p crashpoint.Point) {
			m.must(m.interrupt(p, func() { m.must(m.from.api().DeleteSandbox(m.ctx(), m.id)) }))
			m.expectNothingLeft()
		},
		"a pause": func(m *move, p crashpoint.Point) {
			m.must(m.interrupt(p, func() { m.pause(m.from, m.id) }))
			m.resume(m.to, m.id)
			m.expectOn(m.to)
		},
		"the loss of the node": func(m *move, p crashpoint.Point) {
			_ = m.interrupt(p, m.from.cutPower)
			m.eventually("the delete", 5*time.Minute, func() error { return m.to.api().DeleteSandbox(m.ctx(), m.id) })
			m.expectNothingLeft()
		},
	} {
		for _, point := range pointsOfARound {
			t.Run(name+" at "+string(point), func(t *testing.T) {
				simulate(t, pair, 1, func(w *world) { test(newMove(w, api.CreateRequest{}, 100_000, true), point) })
			})
		}
	}
}

func TestTheFolderOfABaseStaysWhileItIsOfUse(t *testing.T) {
	for name, c := range map[string]struct {
		reflink   bool
		meanwhile func(w *world, h *host, id string)
		others    int // snapshots of the sandbox
		kept      bool
	}{
		"without reflink": {false, func(*world, *host, string) {}, 0, false},
		"with it":         {true, func(*world, *host, string) {}, 0, true},
		"a restart": {true, func(w *world, h *host, _ string) {
			h.crash()
			h.start()
			w.awaitReady()
		}, 0, true},
		"a pause that is not stored": {true, func(w *world, h *host, id string) {
			w.must(errorOf(h.api().Pause(w.ctx(), id, api.PauseRequest{})))
			w.resume(h, id)
		}, 0, true},
		"the next upload": {true, func(w *world, h *host, id string) { w.pause(h, id) }, 1, false},
		"a delete":        {true, func(w *world, h *host, id string) { w.must(h.api().DeleteSandbox(w.ctx(), id)) }, 0, false},
		"a restart, and a shortage of disk": {true, func(w *world, h *host, _ string) {
			h.crash()
			h.start()
			w.awaitReady()
			h.disk.leaveFree(1 << 20)
		}, 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, lone, 1, func(w *world) {
				w.believeInReflink(c.reflink)
				h := w.hosts[0]
				templates, id := h.disk.names("snapshots"), w.create(h, api.CreateRequest{})
				own := func() []string {
					return slices.DeleteFunc(h.disk.names("snapshots"), func(name string) bool { return slices.Contains(templates, name) })
				}
				w.pause(h, id)
				base := own()[0]
				w.resume(h, id)
				c.meanwhile(w, h, id)
				time.Sleep(5 * time.Second)
				left := own()
				if kept := slices.Contains(left, base); kept != c.kept || len(slices.DeleteFunc(left, func(name string) bool { return name == base })) != c.others {
					w.failf("the base is %s, and the node has %v", base, own())
				}
			})
		})
	}
}
