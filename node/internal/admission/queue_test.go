package admission

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// A fullNode has room for four small VMs, and a queue.
type fullNode struct {
	*Queue
	t *testing.T

	mu           sync.Mutex
	running, max map[string]int // by tenant
	served       []string
}

func withFullNode(t *testing.T, test func(*testing.T, *fullNode)) {
	synctest.Test(t, func(t *testing.T) {
		host := Host{CPU: Usage{Total: 4}, Memory: Usage{Total: 64 * gib}, Disk: Usage{Total: 1000 * gib}}
		n := &fullNode{t: t, running: map[string]int{}, max: map[string]int{}}
		n.Queue = NewQueue(New(Policy{CPURatio: 1, MemoryRatio: 1, DiskRatio: 1}, func() Host { return host }), n)
		test(t, n)
		n.Stop()
	})
}

func (n *fullNode) CouldHold(r tenancy.Reservation) error { return n.checkQuota(r.Tenant, r.Sandboxes) }

func (n *fullNode) checkQuota(tenant string, vms int) error {
	if limit := n.max[tenant]; limit > 0 && vms > limit {
		return api.Errorf(api.CodeQuotaExceeded, "over quota")
	}
	return nil
}

func (n *fullNode) Memory(tenant string) int64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return int64(n.running[tenant]) * small.MemoryBytes
}

func requestFor(tenant string, vms int, patience time.Duration) Request {
	return Request{Reservation: tenancy.Reservation{Tenant: tenant, Size: small, Sandboxes: vms}, Patience: patience}
}

// ask takes room for the tenant whose name is the first letter of name.
func (n *fullNode) ask(ctx context.Context, name string, vms int, patience time.Duration) error {
	tenant := name[:1]
	return n.Admit(ctx, requestFor(tenant, vms, patience), func() error {
		n.mu.Lock()
		defer n.mu.Unlock()
		if err := n.checkQuota(tenant, n.running[tenant]+vms); err != nil {
			return err
		}
		if err := n.gate.Admit(small, vms); err != nil {
			return err
		}
		n.running[tenant], n.served = n.running[tenant]+vms, append(n.served, name)
		return nil
	})
}

// wait returns once the request is served or stands in line.
func (n *fullNode) wait(name string, vms int) <-chan error {
	done := make(chan error, 1)
	go func() { done <- n.ask(n.t.Context(), name, vms, time.Hour) }()
	synctest.Wait()
	return done
}

func (n *fullNode) release(tenant string) {
	n.mu.Lock()
	n.running[tenant]--
	n.mu.Unlock()
	n.gate.Release(small, 1)
	n.Wake()
	synctest.Wait()
}

func (n *fullNode) wantServed(want ...string) {
	n.t.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	if !slices.Equal(n.served, want) {
		n.t.Fatalf("served %v, want %v", n.served, want)
	}
	n.served = nil
}

func (n *fullNode) wantRefusal(err error, code api.Code, text string) {
	n.t.Helper()
	if api.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		n.t.Fatalf("got %v, want %s with %q", err, code, text)
	}
}

func TestATenantIsServedInOrderAtEachRelease(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		start := time.Now()
		var names []string
		for i := range 100 {
			names = append(names, fmt.Sprint("a", i))
			n.wait(names[i], 1)
		}
		if n.Len() != 96 {
			t.Errorf("%d wait, want 96", n.Len())
		}
		for range 96 {
			n.release("a")
		}
		if n.wantServed(names...); n.Len() != 0 || time.Since(start) != 0 {
			t.Errorf("%d wait after %s, want none and no time", n.Len(), time.Since(start))
		}
	})
}

func TestTenantsTakeTurns(t *testing.T) {
	withFullNode(t, func(_ *testing.T, n *fullNode) {
		n.wait("z", 4)
		for _, name := range []string{"a1", "a2", "a3", "b1", "b2"} {
			n.wait(name, 1)
		}
		for range 4 {
			n.release("z")
		}
		n.wantServed("z", "a1", "b1", "a2", "b2")
	})
}

func TestATenantAtItsQuotaHoldsUpNoOther(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		n.max["a"] = 1
		n.wait("a1", 1)
		n.wait("a2", 1)
		n.wantRefusal(n.ask(t.Context(), "a3", 1, 0), api.CodeQuotaExceeded, "earlier requests")
		_ = n.ask(t.Context(), "b1", 3, 0)
		n.wait("b2", 1)
		n.release("b")
		n.release("a")
		n.wantServed("a1", "b1", "b2", "a2")
	})
}

func TestBuildsAndWakesDoNotStandBehindCreates(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		n.max["a"] = 1
		n.wait("a1", 1)
		n.wait("a2", 1)
		build, wake := requestFor("a", 0, 0), requestFor("a", 1, 0)
		build.Builds, wake.Wakes = 1, true
		for _, r := range []Request{build, wake} {
			if err := n.Admit(t.Context(), r, func() error { return nil }); err != nil {
				t.Errorf("%+v: %v", r, err)
			}
		}
	})
}

func TestRoomThatComesUnannouncedGoesToThoseWhoWait(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		n.wait("z", 4)
		n.wait("a", 1)
		n.gate.Release(small, 1)
		n.wantRefusal(n.ask(t.Context(), "b", 1, 0), api.CodeNoCapacity, "earlier requests")
		time.Sleep(2 * lookEvery)
		n.wantServed("z", "a")
	})
}

func TestRoomIsSavedUpForALargeRequest(t *testing.T) {
	withFullNode(t, func(_ *testing.T, n *fullNode) {
		n.wait("b", 4)
		n.wait("a", 4)
		n.wait("b1", 1)
		for range 4 {
			time.Sleep(saveFor / 5)
			n.release("b")
		}
		n.wantServed("b", "a")
	})
}

func TestATenantThatHasMoreNeverPassesALargeRequest(t *testing.T) {
	withFullNode(t, func(_ *testing.T, n *fullNode) {
		n.wait("b", 4)
		n.wait("a", 2)
		n.wait("b1", 1)
		for range 2 {
			time.Sleep(10 * saveEvery)
			n.release("b")
		}
		n.wantServed("b", "a")
	})
}

func TestALargeRequestHoldsUpOthersOnlyBriefly(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		n.wait("z", 1)
		ctx, leave := context.WithCancel(t.Context())
		go func() { _ = n.ask(ctx, "a", 4, time.Hour) }()
		synctest.Wait()
		n.wait("b1", 1)
		n.wantServed("z")
		time.Sleep(saveFor + 2*lookEvery)
		n.wantServed("b1")
		// To ask anew gains nothing.
		leave()
		n.wait("a", 4)
		_ = n.ask(t.Context(), "b2", 1, 0)
		n.wantServed("b2")
	})
}

func TestWhatCouldNeverFitIsRefusedAtOnce(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		start := time.Now()
		n.max["b"] = 2
		for range 2 { // the second time behind one who waits
			n.wantRefusal(n.ask(t.Context(), "a", 5, time.Hour), api.CodeNoCapacity, "too small")
			n.wantRefusal(n.ask(t.Context(), "b", 3, time.Hour), api.CodeQuotaExceeded, "over quota")
			n.wait("z", 4)
			n.wait("z", 4)
		}
		if time.Since(start) != 0 {
			t.Errorf("the refusals took %s", time.Since(start))
		}
	})
}

func TestPressureOfEveryKindIsWaitedOut(t *testing.T) {
	for name, press := range map[string]func(*Host){
		"memory":    func(h *Host) { h.Memory.Used = h.Memory.Total },
		"thrashing": func(h *Host) { h.Stall, h.Mapped = 1, h.Memory.Total },
		"disk":      func(h *Host) { h.Disk.Used = h.Disk.Total },
	} {
		withFullNode(t, func(t *testing.T, n *fullNode) {
			measure, eases := n.gate.measure, time.Now().Add(time.Minute)
			n.gate.measure = func() Host {
				host := measure()
				if time.Now().Before(eases) {
					press(&host)
				}
				return host
			}
			n.gate.Disk.Measure = func() Usage { return n.gate.measure().Disk }
			n.gate.Rooms() // as a node does several times a second
			if err := <-n.wait("a", 1); err != nil || time.Now().Before(eases) {
				t.Errorf("%s: %v, %s before it eased", name, err, time.Until(eases))
			}
		})
	}
}

func TestEveryEndOfAWaitFreesItsPlace(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		n.wait("z", 4)
		n.wantRefusal(n.ask(t.Context(), "a", 1, time.Minute), api.CodeNoCapacity, "no room came in time")

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := n.ask(ctx, "a", 1, time.Hour); err == nil || ctx.Err() == nil {
			t.Errorf("for a caller who leaves: %v", err)
		}

		codes := []api.Code{api.CodeMemoryPressure, api.CodeDiskPressure, api.CodeTenantSuspended}
		n.wantRefusal(n.Admit(t.Context(), requestFor("a", 1, time.Hour), func() error {
			defer func() { codes = codes[1:] }()
			return api.Errorf(codes[0], "no")
		}), api.CodeTenantSuspended, "no")

		stopping := NewQueue(n.gate, n)
		time.AfterFunc(time.Second, stopping.Stop)
		n.wantRefusal(stopping.Admit(t.Context(), requestFor("a", 1, time.Hour), func() error { return n.gate.Admit(small, 1) }), api.CodeHostBusy, "stopped")
		if left := n.Len() + stopping.Len(); left != 0 {
			t.Errorf("%d still wait", left)
		}
	})
}

func TestNoTenantCanFillTheQueue(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		n.wait("z", 4)
		for range maxWaiting / 2 {
			n.wait("a", 1)
		}
		n.wantRefusal(<-n.wait("a", 1), api.CodeNoCapacity, "no place left")
		if n.wait("b", 1); n.Len() != maxWaiting/2+1 {
			t.Errorf("%d wait, want half of the places and one", n.Len())
		}
	})
}

func TestRequestsRunSideBySideWhileNobodyWaits(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		start := time.Now()
		var all sync.WaitGroup
		for range 10 {
			all.Go(func() {
				_ = n.Admit(t.Context(), requestFor("a", 1, time.Hour), func() error { time.Sleep(time.Second); return nil })
			})
		}
		if all.Wait(); time.Since(start) != time.Second {
			t.Errorf("ten tries of a second took %s", time.Since(start))
		}
	})
}

func TestATenantOverItsShareOfTheDiskHoldsUpNoOther(t *testing.T) {
	withFullNode(t, func(t *testing.T, n *fullNode) {
		refusal := OverShareError{api.Errorf(api.CodeDiskPressure, "had its share")}
		done := make(chan error)
		go func() { done <- n.Admit(t.Context(), requestFor("a", 1, time.Minute), func() error { return refusal }) }()
		synctest.Wait()
		if err := n.ask(t.Context(), "b1", 1, 0); err != nil {
			t.Error(err)
		}
		n.wantRefusal(<-done, api.CodeDiskPressure, "had its share")
	})
}
