package sim

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/test/standintest"
)

func (h *host) vmmOf(id string) *standintest.VM {
	vms := h.vms.VMs()
	return vms[slices.IndexFunc(vms, func(vm *standintest.VM) bool { return vm.Hostname() == id })]
}

// awaitFailure waits until a sandbox has failed for a reason.
func (w *world) awaitFailure(h *host, id, reason string, limit time.Duration) {
	w.t.Helper()
	w.eventually("the sandbox to fail", limit, func() error {
		s, err := h.api().GetSandbox(w.ctx(), id)
		if err == nil && (s.State != api.StateFailed || !strings.Contains(s.Failure.Reason, reason)) {
			return fmt.Errorf("it is %s: %v", s.State, s.Failure)
		}
		return err
	})
}

// bootFailed finds a sandbox's failure in its history, and the file /f on its disk.
func (w *world) bootFailed(h *host, id, reason string) {
	w.t.Helper()
	history, err := h.api().History(w.ctx(), id)
	if w.must(err); !slices.ContainsFunc(history.Events, func(e api.Event) bool { return e.Type == api.EventFailed && strings.Contains(e.Reason, reason) }) {
		w.failf("no event says %q: %v", reason, history.Events)
	}
	_, err = h.api().Resume(w.ctx(), id, api.ResumeRequest{Boot: true})
	if w.must(err); w.shell(h, id, "cat /f") != "kept" {
		w.failf("the sandbox has lost its file")
	}
}

func TestAHungVMMIsReportedLikeADeadOne(t *testing.T) {
	for name, meanwhile := range map[string]func(w *world, a *host, id string){
		"left alone": func(*world, *host, string) {},
		"in a command": func(w *world, a *host, id string) {
			if _, err := a.api().Exec(w.ctx(), id, api.ExecRequest{Shell: ":"}); api.CodeOf(err) != api.CodeSandboxFailed {
				w.failf("the command ended with %v", err)
			}
		},
		"in a pause": func(w *world, a *host, id string) {
			if _, err := a.api().Pause(w.ctx(), id, api.PauseRequest{}); err == nil || !strings.Contains(err.Error(), "hung") {
				w.failf("the pause ended with %v", err)
			}
		},
	} {
		for _, state := range []byte{'T', 'S'} {
			t.Run(name+"/"+string(state), func(t *testing.T) {
				simulate(t, lone, 1, func(w *world) {
					a := w.hosts[0]
					id := w.create(a, api.CreateRequest{})
					w.shell(a, id, "echo kept >/f")
					a.vmmOf(id).Silence(state)
					meanwhile(w, a, id)
					w.awaitFailure(a, id, "hung", 80*time.Second)
					w.bootFailed(a, id, "hung")
				})
			})
		}
	}
}

func TestAHungVMMHoldsUpNoStart(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		a := w.hosts[0]
		id := w.create(a, api.CreateRequest{})
		a.stop()
		a.vmmOf(id).Silence('T')
		began := time.Now()
		a.start()
		if a.awaitStart(); time.Since(began) > 2*vmm.HangPatience {
			w.failf("the node took %v to start", time.Since(began))
		}
		w.awaitFailure(a, id, "", time.Second)
	})
}

func TestASlowVMMIsNotHung(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		a := w.hosts[0]
		for state, duration := range map[byte]time.Duration{'D': 3 * time.Minute, 'R': 3 * time.Minute, 'T': 50 * time.Second} {
			id := w.create(a, api.CreateRequest{})
			w.shell(a, id, "echo kept >/dev/shm/f")
			end := a.vmmOf(id).Silence(state)
			time.Sleep(duration)
			if end(); w.shell(a, id, "cat /dev/shm/f") != "kept" {
				w.failf("a VMM in the state %c has lost its memory", state)
			}
			w.must(a.api().DeleteSandbox(w.ctx(), id))
		}
	})
}

func TestABootFollowsAFailureThatIsNotYetSaved(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		a := w.hosts[0]
		id := w.create(a, api.CreateRequest{})
		w.shell(a, id, "echo kept >/f")
		a.onCommit(func() error { return syscall.ENOSPC })
		a.vmmOf(id).Kill()
		w.awaitFailure(a, id, "killed", time.Second)
		boot := func() error { return errorOf(a.api().Resume(w.ctx(), id, api.ResumeRequest{Boot: true})) }
		w.wantCode("a boot with no room for a record", boot(), api.CodeDiskPressure)
		a.onCommit(nil)
		if w.must(boot()); w.shell(a, id, "cat /f") != "kept" {
			w.failf("the sandbox has lost its file")
		}
	})
}

func (w *world) isReady(h *host) bool {
	request, err := http.NewRequestWithContext(w.ctx(), http.MethodGet, "http://"+h.port(7070)+"/readyz", nil)
	w.must(err)
	response, err := w.http.RoundTrip(request)
	w.must(err)
	w.must(response.Body.Close())
	return response.StatusCode == http.StatusNoContent
}

func TestAFailedDiskIsNotUsedUntilItWorks(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		a, b := w.hosts[0], w.hosts[1]
		id, other := w.create(a, api.CreateRequest{}), w.create(a, api.CreateRequest{})
		w.shell(a, id, "echo kept >/f")
		a.disk.broken.Store(true)
		a.onCommit(func() error { return syscall.EIO })
		a.vmmOf(id).FailDisk(syscall.EIO)

		// The sandbox says so even though the disk cannot take its record.
		w.awaitFailure(a, id, "disk failed", 5*time.Second)
		time.Sleep(time.Minute)
		described, err := a.itself().Node(w.ctx())
		if w.must(err); w.isReady(a) || !w.isReady(b) || !strings.Contains(strings.Join(described.Warnings, "\n"), "disk has failed") {
			w.failf("A is ready: %v; B: %v; A warns of %q", w.isReady(a), w.isReady(b), described.Warnings)
		}
		for range 4 {
			s, err := a.api().CreateSandbox(w.ctx(), api.CreateRequest{})
			if w.must(err); s.Node != b.id {
				w.failf("a sandbox was placed on the failed disk")
			}
		}
		if _, err := a.api().CreateSandbox(w.ctx(), api.CreateRequest{Placement: api.Placement{Node: api.ThisNode}}); api.CodeOf(err) != api.CodeDiskPressure {
			w.failf("a create on the failed disk gave %v", err)
		}
		w.shell(a, other, "hostname")

		a.disk.broken.Store(false)
		a.onCommit(nil)
		if time.Sleep(5 * time.Second); w.isReady(a) {
			w.failf("the disk is trusted at once")
		}
		if time.Sleep(10 * time.Second); !w.isReady(a) {
			w.failf("the disk is not trusted again")
		}
		w.bootFailed(a, id, "disk failed")
	})
}
