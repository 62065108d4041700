package baseline

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Floor is the least that a restore can cost: the bare VMM is spawned and loads the
// snapshot. Its namespace and disks are there beforehand, and it has no jail.
// firecracker is its path, or empty for the QEMU of driver.
func Floor(s *snapshot.Snapshot, slots *vmm.Slots, driver vmm.Driver, firecracker string) bench.Baseline {
	return bench.Baseline{Name: "floor", Bursts: true, Prepare: func(context.Context) (func(context.Context) error, func(), error) {
		var u undo.Stack
		defer u.Run()
		slot, err := slots.Take()
		if err != nil {
			return nil, nil, err
		}
		u.Push(func() { _ = slot.Release() })
		spec := vmm.Spec{Shape: s.Shape, Dir: filepath.Join(slot.Dir, "disks"), Snapshot: s.Dir}
		if err := errors.Join(os.Mkdir(spec.Dir, 0o700), snapshot.CopyDisks(spec.Dir, s.Dir)); err != nil {
			return nil, nil, err
		}
		run := func(ctx context.Context) error {
			restore := func() (dialer, error) { return restoreOn(ctx, driver, slot, spec) }
			if firecracker != "" {
				restore = func() (dialer, error) { return slot.Net.DialAgent, restoreBare(ctx, firecracker, slot, spec) }
			}
			dial, err := restore()
			if err != nil {
				return err
			}
			return Connect(dial, s.Token).firstCommand(ctx)
		}
		end := u
		u.Keep()
		return run, end.Run, nil
	}}
}

// CopiedFloor is Floor with a fresh copy of Firecracker for each VM, as the jailer makes
// one. The copying is not timed. It shows what it costs to run code that no cache has seen.
func CopiedFloor(s *snapshot.Snapshot, slots *vmm.Slots, firecracker, dir string) bench.Baseline {
	return bench.Baseline{Name: "floor-copied", Prepare: func(ctx context.Context) (func(context.Context) error, func(), error) {
		copied := filepath.Join(dir, "copied")
		_ = os.Remove(copied)
		if err := errors.Join(clone.Path(copied, firecracker), os.Chmod(copied, 0o755)); err != nil {
			return nil, nil, err
		}
		if _, err := os.ReadFile(copied); err != nil { // into the page cache
			return nil, nil, err
		}
		return Floor(s, slots, nil, copied).Prepare(ctx)
	}}
}

type dialer = func(context.Context) (net.Conn, error)

func restoreOn(ctx context.Context, driver vmm.Driver, slot *vmm.Slot, spec vmm.Spec) (dialer, error) {
	start, err := driver.Prepare(ctx, slot)
	if err != nil {
		return nil, err
	}
	machine, err := start(ctx, spec)
	if err != nil {
		return nil, err
	}
	return machine.Dial, nil
}

func restoreBare(ctx context.Context, firecracker string, slot *vmm.Slot, spec vmm.Spec) error {
	cmd := exec.Command(firecracker, "--api-sock", "api.sock", "--level", "Warning")
	cmd.Dir = spec.Dir
	if err := slot.Spawn(cmd); err != nil {
		return err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		for start := time.Now(); ; time.Sleep(max(200*time.Microsecond, time.Since(start)/8)) {
			conn, err := vmm.DialSocket(ctx, filepath.Join(spec.Dir, "api.sock"))
			if err == nil || !slot.Process.Alive() {
				return conn, err
			}
		}
	}}
	body := fmt.Sprintf(`{"snapshot_path": %q, "mem_backend": {"backend_type": "File", "backend_path": %q}, "resume_vm": true}`,
		filepath.Join(spec.Snapshot, vmm.StateFile), filepath.Join(spec.Snapshot, vmm.MemoryFile))
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, "http://firecracker/snapshot/load", strings.NewReader(body))
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return slot.Process.Explain(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusNoContent {
		return slot.Process.Explain(fmt.Errorf("load the snapshot: %s", response.Status))
	}
	return nil
}
