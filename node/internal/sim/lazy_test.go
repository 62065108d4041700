package sim

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/standintest"
)

// createdAlone is created with no peer to ask.
func createdAlone(w *world) *fetch {
	w.hosts[0].stop()
	return created(w)
}

func TestAGuestWaitsForTheStoreAndGoesOn(t *testing.T) {
	for name, c := range map[string]struct {
		shape
		start  func(*world) *fetch
		script string
	}{
		"for its disk":      {lazyPair, resumed, "md5sum " + onDisk},
		"for its memory":    {lazyPair, resumed, "md5sum " + inMemory},
		"for its base disk": {coldPair, createdAlone, "fsck"},
	} {
		for meanwhile, end := range map[string]func(*host){"": nil, ", through a restart": (*host).stop, ", through a crash": (*host).crash} {
			t.Run(name+meanwhile, func(t *testing.T) {
				simulate(t, c.shape, 1, func(w *world) {
					f := c.start(w)
					vm := f.to.vmmOf(f.id)
					f.to.onStore(refuse)
					ended, result := f.begin(c.script + "; echo done >/done")
					f.awaitProblem("store")
					if time.Sleep(90 * time.Second); ended.Load() { // which is longer than a VMM may hang
						w.fatalf("the command has not waited: %v", errorOf(result()))
					}
					if end != nil {
						end(f.to)
						f.to.start()
						f.to.awaitStart()
						time.Sleep(90 * time.Second)
						f.awaitProblem("store")
					}
					f.to.onStore(nil)
					if output, err := result(); end == nil && (err != nil || !strings.Contains(f.sums, output)) {
						w.failf("the command has printed %q: %v", output, err)
					}
					f.awaitFetched()
					f.want("cat /done", "done\n")
					if f.wantWhole(); f.to.vmmOf(f.id) != vm {
						w.failf("the sandbox has another VM")
					}
				})
			})
		}
	}
}

func TestASandboxThatHasFetchedAllNeedsNoStore(t *testing.T) {
	for name, start := range map[string]func(*world) *fetch{"resumed": resumed, "created": createdAlone} {
		t.Run(name, func(t *testing.T) {
			simulate(t, coldPair, 1, func(w *world) {
				f := start(w)
				f.shell("echo kept >/f")
				f.awaitFetched()
				f.to.onStore(refuse)
				f.wantWhole()
				w.must(errorOf(f.CreateCheckpoint(w.ctx(), f.id, api.CheckpointRequest{Wait: api.DurabilityLocal})))
				f.to.cutPower()
				f.to.start()
				f.to.awaitStart()
				f.to.onStore(withhold) // a boot is a change of state, which the store has to hear of
				w.awaitFailure(f.to, f.id, "", time.Minute)
				f.boot()
			})
		})
	}
}

// boot checks that a failed sandbox has its disks, with the file /f.
func (f *fetch) boot() {
	f.t.Helper()
	f.bootFailed(f.to, f.id, "")
	if f.shell("fsck"); f.sums != "" && !strings.Contains(f.sums, f.shell("md5sum "+onDisk)) {
		f.failf("the sandbox has another %s", onDisk)
	}
}

func TestTheLifeCycleWorksWhileAFetchIsUnderWay(t *testing.T) {
	// Each leaves f the sandbox that must have all.
	for name, operation := range map[string]func(f *fetch) error{
		"pause": func(f *fetch) error {
			if err := errorOf(f.Pause(f.ctx(), f.id, api.PauseRequest{Wait: api.DurabilityStored})); err != nil {
				return err
			}
			return errorOf(f.OnNode(f.from.id).Resume(f.ctx(), f.id, api.ResumeRequest{}))
		},
		"fork": func(f *fetch) error {
			forks, err := f.Fork(f.ctx(), f.id, api.ForkRequest{})
			if err == nil {
				f.wantWhole()
				f.id = forks[0].ID
			}
			return err
		},
		"checkpoint": func(f *fetch) error {
			if err := errorOf(f.CreateCheckpoint(f.ctx(), f.id, api.CheckpointRequest{Name: "later", Wait: api.DurabilityStored})); err != nil {
				return err
			}
			f.shell("rm /f " + onDisk + " " + inMemory)
			return errorOf(f.Rollback(f.ctx(), f.id, api.RollbackRequest{Checkpoint: "later"}))
		},
		"rollback": func(f *fetch) error {
			if err := errorOf(f.Rollback(f.ctx(), f.id, api.RollbackRequest{Checkpoint: "earlier"})); err != nil {
				return err
			}
			f.want("ls /; echo kept >/f", onDisk+"\n")
			return nil
		},
		"drain": func(f *fetch) error {
			err := f.to.api().Drain(f.ctx(), f.to.id, nil)
			if err == nil && f.view().Node != f.from.id {
				return errors.New("the sandbox has not moved")
			}
			return err
		},
	} {
		for _, store := range []string{"up", "down"} {
			t.Run(name+"/the store is "+store, func(t *testing.T) {
				simulate(t, lazyPair, 1, func(w *world) {
					f := newFetch(w, api.DefaultTenant)
					w.checkpoint(f.from, f.id, "earlier")
					f.move().shell("echo kept >/f")
					if store == "down" {
						f.to.onStore(refuse)
						w.wantCode("with the store down", operation(f), api.CodeStoreUnavailable)
						f.want("cat /f", "kept\n")
						f.wantPartial()
						f.to.onStore(nil)
						time.Sleep(time.Second)
					}
					w.must(operation(f))
					f.want("cat /f", "kept\n")
					f.wantWhole()
					f.deleteAll()
				})
			})
		}
	}
}

func TestADeleteEndsAFetchAndTheGuestThatWaitsForIt(t *testing.T) {
	for name, fault := range map[string]func(storetest.Call, *storetest.Fate){"no pack can be read": withhold, "the store is down": refuse} {
		t.Run(name, func(t *testing.T) {
			simulate(t, lazyPair, 1, func(w *world) {
				f := resumed(w)
				f.to.onStore(fault)
				_, result := f.begin(sumOfAll)
				f.awaitProblem("store")
				if err := f.DeleteSandbox(w.ctx(), f.id); err != nil {
					w.wantCode("the delete", err, api.CodeStoreUnavailable)
				}
				if time.Sleep(10 * time.Second); len(f.to.vms.VMs()) > 0 || len(f.to.partials()) > 0 {
					w.failf("the host still has %d VMs, and parts of %v", len(f.to.vms.VMs()), f.to.partials())
				}
				if f.to.onStore(nil); errorOf(result()) == nil {
					w.failf("the command has succeeded")
				}
				f.deleteAll()
			})
		})
	}
}

// sources has the ways to start lazily from what can then be deleted.
var sources = map[string]func(w *world) (f *fetch, remove func() error){
	"template": func(w *world) (*fetch, func() error) {
		f := created(w)
		f.from.stop()
		return f, func() error {
			defer f.from.start()
			defer time.Sleep(10 * time.Second)
			return f.DeleteTemplate(w.ctx(), api.DefaultTemplate)
		}
	},
	"parent": func(w *world) (*fetch, func() error) {
		f, parent := clone(w)
		return f, func() error { return f.DeleteSandbox(w.ctx(), parent) }
	},
	"parent on the same host": func(w *world) (*fetch, func() error) {
		f := newFetch(w, api.DefaultTenant)
		w.checkpoint(f.from, f.id, "c")
		f.shell(fmt.Sprintf("head -c%d /dev/urandom >%s; head -c%[1]d /dev/urandom >%[3]s", bulk, onDisk, inMemory))
		w.create(f.to, api.CreateRequest{}) // so that the host has the template
		f.move().awaitFetched()
		parent := f.clone()
		return f, func() error { return f.DeleteSandbox(w.ctx(), parent) }
	},
	"checkpoint": func(w *world) (*fetch, func() error) {
		f, parent := clone(w)
		return f, func() error { return f.DeleteCheckpoint(w.ctx(), parent, "c") }
	},
}

// clone starts a sandbox from the checkpoint c of another.
func clone(w *world) (f *fetch, parent string) {
	f = newFetch(w, api.DefaultTenant)
	w.checkpoint(f.from, f.id, "c")
	return f, f.clone()
}

func (f *fetch) clone() (parent string) {
	parent, f.Client = f.id, f.to.api()
	f.id = f.create(f.to, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: parent, Checkpoint: "c"}})
	f.wantPartial()
	f.losePeersCopy()
	return parent
}

func (w *world) storedBytes() (bytes int64) {
	objects, err := w.store.List(w.ctx(), "tenants/")
	w.must(err)
	for _, o := range objects {
		bytes += o.Size
	}
	return bytes
}

// awaitUnpinned waits until the store has lost the packs that only the pin had kept.
func (f *fetch) awaitUnpinned(pinned int64) {
	f.t.Helper()
	f.eventually("the pin and its packs to go", time.Minute, func() error {
		if now := f.storedBytes(); now > pinned-bulk {
			return fmt.Errorf("the store has %d bytes, and had %d", now, pinned)
		}
		return f.to.fetchesNothing()
	})
}

func TestAPinKeepsWhatIsDeletedUntilItHasArrived(t *testing.T) {
	for name, source := range sources {
		for _, meanwhile := range []string{"", ", through a crash"} {
			t.Run(name+meanwhile, func(t *testing.T) {
				simulate(t, coldPair, 1, func(w *world) {
					f, remove := source(w)
					f.to.onStore(withhold)
					w.must(remove())
					time.Sleep(time.Minute)
					if w.collect(); meanwhile != "" {
						f.to.crash()
						f.to.start()
						w.awaitReady()
					}
					f.wantPartial()
					pinned := w.storedBytes()
					f.to.onStore(nil)
					f.wantWhole()
					f.awaitUnpinned(pinned)
				})
			})
		}
	}
}

func TestABootAfterAPowerCutHasAllThatWasSynced(t *testing.T) {
	all := map[string]func(w *world) (*fetch, func() error){"pause": func(w *world) (*fetch, func() error) {
		return resumed(w), func() error { return nil } // its resume has dropped it
	}}
	for name, source := range sources {
		all[name] = source
	}
	for name, source := range all {
		t.Run("the "+name+" has been deleted for hours", func(t *testing.T) {
			simulate(t, coldPair, 1, func(w *world) {
				f, remove := source(w)
				f.to.onStore(withhold)
				f.shell("echo lost >/f; echo kept >/f")
				w.must(remove())
				time.Sleep(time.Minute)
				f.wantPartial()
				f.to.cutPower()
				f.from.stop()
				for range 3 {
					time.Sleep(12 * time.Hour)
					w.collect()
				}
				f.to.onStore(nil)
				f.from.start()
				f.to.start()
				w.awaitReady()
				f.boot()
				w.eventually("the pin to go", time.Minute, f.to.fetchesNothing)
				f.deleteAll()
			})
		})
	}
}

var flushStep = flag.Int("flush-step", 9, "strike a lazy resume at one flush in so many")

// The seeds strike only while no flush is under way. This strikes during one, between a resume and the
// end of its fetch, and then cuts the power once more.
func TestALazyResumeSurvivesAFaultAtAnyFlush(t *testing.T) {
	for name, strike := range map[string]func(*host){"power cut": (*host).cutPower, "crash": (*host).crash} {
		for flush, struck := int32(1), true; struck; flush += int32(*flushStep) {
			struck = false
			t.Run(fmt.Sprint(name, " at ", flush), func(t *testing.T) {
				simulate(t, lazyPair, 1, func(w *world) {
					f := newFetch(w, api.DefaultTenant)
					f.shell("echo kept >/f")
					w.pause(f.from, f.id)
					f.Client = f.to.api()
					var flushes atomic.Int32
					due, over, synced := make(chan struct{}), make(chan struct{}), make(chan bool, 1)
					f.to.disk.beforeFlush.Store(new(func() {
						if flushes.Add(1) == flush {
							close(due)
							<-over
						}
					}))
					go func() {
						synced <- errorOf(f.to.itself().Resume(w.ctx(), f.id, api.ResumeRequest{})) == nil && f.try("echo synced >/g") == nil
					}()
					select {
					case <-due:
						struck = true
					case <-time.After(10 * time.Second):
						f.to.disk.beforeFlush.Store(nil)
						f.awaitFetched()
						return
					}
					strike(f.to)
					close(over)
					wasSynced := <-synced
					f.to.start()
					w.awaitReady()
					w.eventually("the sandbox to start", time.Minute, func() error {
						return errorOf(f.Resume(w.ctx(), f.id, api.ResumeRequest{Boot: f.view().State == api.StateFailed}))
					})
					if f.want("fsck; cat /f; echo last >/f", "kept\n"); wasSynced {
						f.want("cat /g", "synced\n")
					}
					f.awaitFetched()
					f.shell("echo kept >/f")
					last := w.hosts[slices.IndexFunc(w.hosts, func(h *host) bool { return h.id == f.view().Node })]
					last.cutPower()
					last.start()
					w.awaitReady()
					f.boot()
				})
			})
		}
	}
}

func TestThePagersDeathLosesNothingThatWasSynced(t *testing.T) {
	for _, node := range []string{"up", "down"} {
		t.Run("the node is "+node, func(t *testing.T) {
			simulate(t, lazyPair, 1, func(w *world) {
				other := w.create(w.hosts[1], api.CreateRequest{})
				f := resumed(w)
				f.to.onStore(withhold)
				f.shell("echo kept >/f")
				reason := standintest.PagerDied
				if node == "down" {
					f.to.crash()
					reason = ""
				}
				if ended := f.to.vms.KillPager(); !slices.Equal(ended, []string{f.id}) {
					w.fatalf("the pager had served %v", ended)
				}
				f.to.start()
				w.awaitReady()
				w.awaitFailure(f.to, f.id, reason, time.Minute)
				w.wantCode("a boot that lacks blocks", errorOf(f.Resume(w.ctx(), f.id, api.ResumeRequest{Boot: true})), api.CodeStoreUnavailable)
				f.to.onStore(nil)
				f.boot()
				w.shell(f.to, other, "fsck")
				f.deleteAll()
			})
		})
	}
}

func TestALazyStartThatFailsNamesItsOwnCause(t *testing.T) {
	simulate(t, coldPair, 1, func(w *world) {
		f := createdAlone(w)
		f.to.onStore(withhold)
		f.awaitProblem("store")
		f.to.vms.Refusal.Store(new(errors.New("the VMM is broken")))
		err := errorOf(f.CreateSandbox(w.ctx(), api.CreateRequest{}))
		if w.wantCode("the create", err, api.CodeStartFailed); !strings.Contains(fmt.Sprint(err), "the VMM is broken") {
			w.failf("the create has failed with %v", err)
		}
	})
}

func TestAPartialSnapshotUnderAVMIsNotEvicted(t *testing.T) {
	for _, meanwhile := range []string{"", "after a crash"} {
		t.Run(meanwhile, func(t *testing.T) {
			simulate(t, lazyPair, 1, func(w *world) {
				f := resumed(w)
				f.to.onStore(withhold)
				if meanwhile != "" {
					f.to.crash()
					f.to.start()
					w.awaitReady()
				}
				partial := f.to.partials()
				f.to.disk.leaveFree(100 << 20)
				time.Sleep(time.Minute)
				// The template's copy shows that the node has evicted all that it may.
				if left := f.to.disk.names("snapshots"); len(partial) != 1 || !slices.Equal(left, partial) {
					w.failf("the host has %v, and had parts of %v", left, partial)
				}
				f.to.disk.resize(0)
				f.to.onStore(nil)
				f.await("running")
				f.wantWhole()
				f.deleteAll()
			})
		})
	}
}

func TestTheRemovalOfALostNodeDropsItsPins(t *testing.T) {
	simulate(t, coldPair, 1, func(w *world) {
		f, parent := clone(w)
		f.to.onStore(withhold)
		w.must(f.DeleteSandbox(w.ctx(), parent))
		f.to.cutPower()
		time.Sleep(2 * time.Minute)
		pinned := w.storedBytes()
		if len(f.to.pins()) == 0 {
			w.fatalf("the lost node has no pin")
		}
		w.must(f.from.api().RemoveNode(w.ctx(), f.to.id))
		w.eventually("the pin and its packs to go", time.Minute, func() error {
			if pins, now := f.to.pins(), w.storedBytes(); len(pins) > 0 || now > pinned-bulk {
				return fmt.Errorf("the store has %v and %d bytes, and had %d", pins, now, pinned)
			}
			return nil
		})
	})
}

func TestAFormerNodeLendsAPauseUntilItHasArrived(t *testing.T) {
	simulate(t, lazyPair, 1, func(w *world) {
		f := newFetch(w, api.DefaultTenant)
		w.must(errorOf(f.Pause(w.ctx(), f.id, api.PauseRequest{Wait: api.DurabilityStored})))
		f.to.onStore(func(call storetest.Call, _ *storetest.Fate) {
			if readsPack(call) && call.Bytes > 64<<10 { // and so is no index
				w.failf("%d bytes have come from the store", call.Bytes)
			}
		})
		w.must(errorOf(f.OnNode(f.to.id).Resume(w.ctx(), f.id, api.ResumeRequest{})))
		f.wantPartial()
		f.awaitFetched()
		f.wantWhole()
		if time.Sleep(30 * time.Second); len(f.from.disk.names("snapshots")) != 1 {
			w.failf("the former node has more than its template: %v", f.from.disk.names("snapshots"))
		}
	})
}
