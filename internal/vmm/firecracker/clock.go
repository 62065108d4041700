package firecracker

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/mod/semver"

	"github.com/kilnvm/kiln/internal/vmm"
)

// Clocksource implements vmm.Driver. KVM can move only its own clock on.
func (*Driver) Clocksource() string { return "kvm-clock" }

// CanSleep implements vmm.Driver. It looks for the time of day that KVM notes beside its clock. Without
// that a load would fail, and Firecracker has no call that tells.
func (d *Driver) CanSleep(dir string, began time.Time) error {
	if semver.Compare(d.binary.Version, "v1.15.1") < 0 {
		return fmt.Errorf("it runs on Firecracker %s, and a sleep takes v1.15.1 or later", d.binary.Version)
	}
	f, err := os.Open(filepath.Join(dir, vmm.StateFile))
	if err != nil {
		return err
	}
	defer f.Close()
	state, err := io.ReadAll(io.LimitReader(f, vmm.StateSize))
	if err != nil {
		return err
	}
	// It follows the flags and the padding of a struct kvm_clock_data.
	const hasRealtime = 4
	for now := time.Now(); len(state) >= 16; state = state[1:] {
		flags, noted := binary.LittleEndian.Uint64(state), time.Unix(0, int64(binary.LittleEndian.Uint64(state[8:])))
		if flags < 1<<8 && flags&hasRealtime != 0 && !noted.Before(began) && !noted.After(now) {
			return nil
		}
	}
	return errors.New("this host cannot move a guest's clock on, which takes Linux 5.16 or later on x86-64, with the clocksource tsc")
}
