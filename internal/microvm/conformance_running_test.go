package microvm_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// diskLimit has a limit that no host is too slow to show: the read cannot end sooner.
func (c conformance) diskLimit(t *testing.T) {
	if !c.linux {
		t.Skip("the stand-in has no disk to slow")
	}
	vm := c.host.Restore(t, c.template)
	vmmtest.Shell(t, vm, "dd if=/dev/zero of=/large bs=64k count=80 conv=fsync")
	check(t, vm.LimitDisks(t.Context(), vmm.DiskLimit{BytesPerSecond: 1 << 20}))
	began := time.Now()
	vmmtest.Shell(t, vm, "dd if=/large of=/dev/null bs=64k iflag=direct")
	if took := time.Since(began); took < 2*time.Second {
		t.Errorf("5 MiB were read in %v, at a limit of 1 MiB a second", took)
	}
}

func (c conformance) clock(t *testing.T) {
	if !c.linux {
		t.Skip("the stand-in has the host's clock")
	}
	vm := c.host.Restore(t, c.template)
	for _, off := range []time.Duration{time.Hour, -24 * time.Hour} {
		vmmtest.Shell(t, vm, fmt.Sprint("date -s @", time.Now().Add(off).Unix()))
		// A call that is slow to be answered gives up, and the node's next one mends the clock.
		for range 10 {
			if vm.FollowClock(t.Context()) == nil {
				break
			}
		}
		before := time.Now().Unix()
		shown, err := strconv.ParseInt(strings.TrimSpace(vmmtest.Shell(t, vm, "date +%s")), 10, 64)
		if check(t, err); shown < before-3 || shown > time.Now().Unix()+3 {
			t.Errorf("a clock that was off by %v is now off by %d s", off, shown-before)
		}
	}
}
