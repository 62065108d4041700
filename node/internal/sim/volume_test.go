package sim

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/test/standintest"
)

const contested = "work"

func withVolume(name string, readOnly bool) api.CreateRequest {
	return api.CreateRequest{Volumes: []api.Mount{{Volume: name, Path: "/v", ReadOnly: readOnly}}}
}

func (w *world) newVolume(h *host, name string) {
	w.t.Helper()
	w.must(errorOf(h.api().CreateVolume(w.ctx(), api.VolumeRequest{Name: name, SizeBytes: 16 << 20})))
}

// clearVolumes deletes all sandboxes and volumes, and checks that nothing is left of them.
func (w *world) clearVolumes() {
	w.t.Helper()
	w.eventually("nothing to be left", 15*time.Minute, func() (err error) {
		c := w.hosts[0].api()
		for s, failure := range c.Sandboxes(w.ctx(), api.ListOptions{}) {
			err = errors.Join(err, failure, c.DeleteSandbox(w.ctx(), s.ID))
		}
		volumes, failure := c.ListVolumes(w.ctx())
		for _, v := range volumes {
			err = errors.Join(err, c.DeleteVolume(w.ctx(), v.Name))
		}
		for _, h := range w.hosts {
			if machines, snapshots := h.disk.names("machines"), h.disk.names("snapshots"); len(machines) > 0 || len(snapshots) > 1 {
				err = errors.Join(err, fmt.Errorf("%s has the machines %v and the snapshots %v", h, machines, snapshots))
			}
		}
		if left := w.keys("tenants/default/owners/volume-"); left != nil {
			err = errors.Join(err, fmt.Errorf("the store has %v", left))
		}
		return errors.Join(err, failure, w.storeIsClean("/owners/", "receipts/", "holdings/", "sandboxes/", "/collectors/"))
	})
}

// A relay is one volume, which all nodes try to give to a sandbox of theirs, again and again.
type relay struct {
	*run
	draw *rand.Rand
	// The volume has a number. It was last given written, and can have gone back as far as floor.
	floor, written int
	// lossy says that the writer may have lost what it had not stored.
	lossy bool
	// turns has each sandbox that has had the volume, in order. It is guarded by run.mu.
	turns []string
}

// TestVolumeSeeds checks under faults that a volume never has two writers, and loses only what it may.
func TestVolumeSeeds(t *testing.T) {
	for seed := *firstSeed + *share; seed < *firstSeed+(*seedCount+3)/4; seed += *shares {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			draw := rand.New(rand.NewPCG(seed, 23))
			simulate(t, pick(draw, pair, trio, lazyPair), seed, func(w *world) {
				r := &relay{run: newRun(w), draw: draw}
				for _, h := range w.hosts {
					h.vms.Woken, h.vms.Ran = r.woken, r.ran
				}
				w.newVolume(w.hosts[0], contested)
				first := w.create(w.hosts[0], withVolume(contested, false))
				w.shell(w.hosts[0], first, "echo 0 >/v/number")
				w.must(w.hosts[0].api().DeleteSandbox(w.ctx(), first))
				for range 4 {
					r.turn()
				}
				w.clearVolumes()
			})
		})
	}
}

func (r *relay) woken(vm *standintest.VM) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Contains(r.turns, vm.Hostname()) {
		r.turns = append(r.turns, vm.Hostname())
	}
}

func (r *relay) ran(vm *standintest.VM) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last := r.turns[len(r.turns)-1]; last != vm.Hostname() {
		r.failf("the volume has two writers: %s has run a command, and %s had got it", vm.Hostname(), last)
	}
}

// contend has every node ask for the volume at once.
func (r *relay) contend(recovers bool) (won []api.Sandbox) {
	request := withVolume(contested, false)
	request.Recover, request.Placement.Node = recovers, api.ThisNode
	for _, s := range atOnce(r.nodes, func(i int) *api.Sandbox {
		s, err := r.hosts[i].api().CreateSandbox(r.within(20*time.Second), request)
		r.logf("create on %s: %v", r.hosts[i], err)
		return s
	}) {
		if s != nil {
			won = append(won, *s)
		}
	}
	if len(won) > 1 {
		r.fatalf("the volume has two writers: %s and %s", won[0].ID, won[1].ID)
	}
	return won
}

// turn is the time of one writer, with one fault.
func (r *relay) turn() {
	recovers := r.draw.IntN(2) == 0
	var s api.Sandbox
	r.eventually("a writer", settling, func() error {
		won := r.contend(recovers)
		if won == nil {
			// A create whose answer was lost, or a deletion that was, has left one.
			for other := range r.entry(0).api().Sandboxes(r.ctx(), api.ListOptions{}) {
				_ = r.entry(0).api().DeleteSandbox(r.ctx(), other.ID)
			}
			return errors.New("no node has got the volume")
		}
		s = won[0]
		return nil
	})
	home := r.hosts[slices.IndexFunc(r.hosts, func(h *host) bool { return h.id == s.Node })]
	found, err := strconv.Atoi(r.shell(home, s.ID, "cat /v/number"))
	if r.must(err); found > r.written || found < r.floor || found < r.written && !r.lossy {
		r.fatalf("the volume has %d, and %d was written to it, and %d stored", found, r.written, r.floor)
	}
	r.floor, r.written, r.lossy = found, r.written+1, false
	r.shell(home, s.ID, fmt.Sprintf("echo %d >/v/number; head -c%d /dev/urandom >/v/bulk", r.written, bulk))
	if r.draw.IntN(2) == 0 {
		r.pause(home, s.ID)
		home = pick(r.draw, r.hosts...)
		r.resume(home, s.ID)
		r.floor = r.written
	}

	f := fault{
		trouble: pick(r.draw, partition, partition, isolation, isolation, brokenLink, crash, powerCut, restart, deadVMM, storeDown, storeSilent, storeFlaky, outage),
		lasts:   pick(r.draw, 2*time.Second, 20*time.Second, 90*time.Second),
	}
	r.lossy = recovers || f.trouble == powerCut
	var others sync.WaitGroup
	delay, via := pick(r.draw, 0, 20*time.Millisecond, time.Second, 40*time.Second), r.draw.IntN(r.nodes)
	others.Go(func() {
		time.Sleep(delay)
		r.logf("delete: %v", r.entry(via).api().DeleteSandbox(r.ctx(), s.ID))
	})
	time.Sleep(r.upTo(60 * time.Millisecond))
	r.strike(f, home)
	for until := time.Now().Add(f.lasts); time.Now().Before(until); time.Sleep(7 * time.Second) {
		r.contend(false)
		for _, h := range r.hosts {
			_, _ = h.itself().Exec(r.within(time.Second), s.ID, api.ExecRequest{Shell: "cat /v/number"})
		}
	}
	others.Wait()
	r.heal()
	r.awaitReady()
}

func TestACrashAtEachStepOfAVolume(t *testing.T) {
	for _, point := range []crashpoint.Point{crashpoint.VolumesClaimed, crashpoint.CreateStarted, crashpoint.ForkCaptured, crashpoint.ForkStarted, crashpoint.DeleteCommitted, crashpoint.VolumesSaved} {
		for _, s := range []shape{lonePrivate, pair} {
			t.Run(fmt.Sprint(point, " ", s.nodes), func(t *testing.T) {
				simulate(t, s, 1, func(w *world) {
					h, last := w.hosts[0], w.hosts[s.nodes-1]
					w.newVolume(h, contested)
					id := w.create(h, withVolume(contested, false))
					w.shell(h, id, "echo kept >/v/file")
					crashed := make(chan struct{})
					crash := sync.OnceFunc(func() {
						go func() {
							defer close(crashed)
							h.crash()
						}()
					})
					w.onPoint(func(p crashpoint.Point) {
						if p == point {
							crash()
						}
					})
					_, _ = h.api().Fork(w.ctx(), id, api.ForkRequest{})
					_ = h.api().DeleteSandbox(w.ctx(), id)
					request := withVolume(contested, false)
					request.Placement.Node = api.ThisNode
					_, _ = h.api().CreateSandbox(w.ctx(), request)
					<-crashed
					h.start()
					w.awaitReady()

					for s, err := range h.api().Sandboxes(w.ctx(), api.ListOptions{}) {
						w.must(errors.Join(err, h.api().DeleteSandbox(w.ctx(), s.ID)))
					}
					if kept := w.shell(last, w.create(last, withVolume(contested, false)), "cat /v/file"); kept != "kept" {
						w.failf("the volume has %q", kept)
					}
					w.clearVolumes()
				})
			})
		}
	}
}

func TestAVolumeOutlivesTheNodeOfItsWriter(t *testing.T) {
	simulate(t, lazyPair, 1, func(w *world) {
		lost, other := w.hosts[1], w.hosts[0]
		w.newVolume(lost, contested)
		id := w.create(lost, withVolume(contested, false))
		w.shell(lost, id, "echo saved >/v/file")
		time.Sleep(70 * time.Second)
		w.shell(lost, id, "echo lost >/v/file")
		lost.crash()
		time.Sleep(time.Minute)

		_, err := other.api().CreateSandbox(w.ctx(), withVolume(contested, false))
		if w.wantCode("a second writer", err, api.CodeVolumeInUse); !strings.Contains(err.Error(), id) {
			w.failf("the refusal does not name the writer: %v", err)
		}
		w.wantCode("deleting the writer", other.api().DeleteSandbox(w.ctx(), id), api.CodeSandboxUnavailable)
		w.must(other.api().ReleaseVolume(w.ctx(), contested))
		next := w.create(other, withVolume(contested, false))
		if found := w.shell(other, next, "cat /v/file; echo next >/v/file"); found != "saved" {
			w.failf("the volume has %q", found)
		}
		w.must(other.api().DeleteSandbox(w.ctx(), next))

		// Its guest has run on, but can no longer give anything back.
		lost.start()
		w.awaitReady()
		_ = lost.api().DeleteSandbox(w.ctx(), id)
		time.Sleep(2 * time.Minute)
		if found := w.shell(lost, w.create(lost, withVolume(contested, true)), "cat /v/file"); found != "next" {
			w.failf("the volume has %q", found)
		}
		w.clearVolumes()
	})
}

func (w *world) packedBytes() (total int64) {
	packs, err := w.store.List(w.ctx(), "tenants/default/data/")
	w.must(err)
	for _, pack := range packs {
		total += pack.Size
	}
	return total
}

func TestAVolumeIsFetchedUnderItsSandboxAndForkedByName(t *testing.T) {
	simulate(t, lazyPair, 1, func(w *world) {
		a, b := w.hosts[0], w.hosts[1]
		w.newVolume(a, contested)
		id := w.create(a, withVolume(contested, false))
		sum := w.shell(a, id, fmt.Sprintf("head -c%d /dev/urandom >/v/bulk; md5sum /v/bulk", 4*bulk))
		w.must(a.api().DeleteSandbox(w.ctx(), id))
		time.Sleep(5 * time.Second)
		before := w.packedBytes()
		w.must(errorOf(b.api().ForkVolume(w.ctx(), contested, api.ForkVolumeRequest{Name: "fork"})))
		if added := w.packedBytes() - before; added > 4096 {
			w.failf("a fork has added %d bytes to the store", added)
		}
		w.must(b.api().DeleteVolume(w.ctx(), contested))
		w.collect()

		a.stop()
		id = w.create(b, withVolume("fork", false))
		if s, err := b.api().GetSandbox(w.ctx(), id); err != nil || s.Fetching == nil {
			w.failf("the sandbox has waited for all of its volume: %+v, %v", s, err)
		}
		if found := w.shell(b, id, "md5sum /v/bulk"); found != sum {
			w.failf("the fork has %s, not %s", found, sum)
		}
		a.start()
		w.awaitReady()
		w.clearVolumes()
	})
}

func TestOneOfManyCreatesGetsAVolumesName(t *testing.T) {
	simulate(t, trio, 1, func(w *world) {
		for round := range 10 {
			made := slices.DeleteFunc(atOnce(6, func(i int) error {
				time.Sleep(w.upTo(30 * time.Millisecond))
				return errorOf(w.hosts[i%3].api().CreateVolume(w.ctx(), api.VolumeRequest{Name: fmt.Sprint("v", round), SizeBytes: 16 << 20}))
			}), func(err error) bool { return api.CodeOf(err) == api.CodeAlreadyExists })
			if len(made) > 1 || errors.Join(made...) != nil {
				w.failf("the creates of one name gave %v", made)
			}
		}
		w.clearVolumes()
	})
}

func TestVolumesGoWithTheirTenant(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		c := w.tenantWith("acme", api.Holdings{})
		for i, h := range w.hosts {
			name := fmt.Sprint("v", i)
			w.must(errorOf(h.api().AsTenant("acme").CreateVolume(w.ctx(), api.VolumeRequest{Name: name, SizeBytes: 16 << 20})))
			w.must(errorOf(c.CreateSandbox(w.ctx(), withVolume(name, i == 0))))
		}
		w.must(w.hosts[0].api().DeleteTenant(w.ctx(), "acme"))
		w.eventually("all of the tenant's to be gone", 5*time.Minute, func() error {
			for _, h := range w.hosts {
				if disks := h.files("*/*/volume-*"); disks != nil {
					return fmt.Errorf("%s has %v", h, disks)
				}
				for _, snapshot := range h.disk.names("snapshots") {
					if h.files("snapshots/"+snapshot+"/kernel") == nil {
						return fmt.Errorf("%s has the content %s", h, snapshot)
					}
				}
			}
			if left := w.keys("tenants/acme/"); left != nil {
				return fmt.Errorf("the store has %v", left)
			}
			return nil
		})
	})
}
