package qemu

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/vmm"
)

// The microvm machine cannot map the memory of a virtio-mem device. So all that may ever be added is
// plain memory, which the guest's command line hides, and the device only tells it how much of that to
// use. That memory is a shared sparse file, vmm.AddedFile, which a capture and a restore clone:
// QEMU would else go through every page of it.

// The machine has memory up to lowEnd, and the rest from highStart on.
const lowEnd, highStart = 3 << 30, 4 << 30

// gap is the memory between the boot memory and that which is added, which must lie in one piece and
// begin with one of the guest's sections. Only the initramfs passes through it, so it is not saved.
func gap(h vmm.Hardware) int64 {
	return max(lowEnd, (h.BootMemory/vmm.Section+1)*vmm.Section) - h.BootMemory
}

// memoryArguments returns those of QEMU, and what they add to the kernel's.
func memoryArguments(spec vmm.Spec, file string) (args []string, kernelArgs string) {
	// A booted guest writes through to its memory file, which a capture then
	// copies. A restored one maps its snapshot's file privately.
	share := "on"
	if spec.Snapshot != "" {
		share = "off"
	}
	const machine = "microvm,acpi=on,rtc=on"
	h, boot := spec.Hardware, spec.BootMemory()
	args = []string{"-object", fmt.Sprintf("memory-backend-file,id=ram,size=%d,mem-path=%s,share=%s", boot, file, share)}
	if h.Region == 0 {
		return append(args, "-machine", machine+",memory-backend=ram", "-m", fmt.Sprintf("%dM", boot>>20)), ""
	}
	bootEnd := boot
	if boot > lowEnd {
		bootEnd += highStart - lowEnd
	}
	return append(args,
		"-machine", machine, "-m", fmt.Sprintf("%dM", (boot+gap(h)+h.Region)>>20),
		"-object", fmt.Sprintf("memory-backend-file,id=gap,size=%d,mem-path=gap,share=on", gap(h)),
		"-object", fmt.Sprintf("memory-backend-file,id=added,size=%d,mem-path=%s,share=on", h.Region, vmm.AddedFile),
		"-numa", "node,memdev=ram", "-numa", "node,memdev=gap", "-numa", "node,memdev=added",
		"-object", fmt.Sprintf("memory-backend-ram,id=unused,size=%d,share=on,reserve=off", h.Region),
		"-device", fmt.Sprintf("virtio-mem,id=mem,memdev=unused,block-size=2M,memaddr=%d", boot+gap(h)+highStart-lowEnd),
	), fmt.Sprintf(" mem=%d", bootEnd)
}

// stageAdded gives a machine an AddedFile of its own. QEMU makes that of a boot.
func stageAdded(dir string, spec vmm.Spec) error {
	if spec.Snapshot == "" || spec.Hardware.Region == 0 {
		return nil
	}
	return clone.Path(filepath.Join(dir, vmm.AddedFile), filepath.Join(spec.Snapshot, vmm.AddedFile))
}

func (m *machine) addedFile() string { return filepath.Join(m.slot.Dir, vmm.AddedFile) }

func (m *machine) saveAdded(dir string) error {
	if _, err := os.Stat(m.addedFile()); err != nil {
		return nil //nolint:nilerr // the machine has none
	}
	return clone.Path(filepath.Join(dir, vmm.AddedFile), m.addedFile())
}

const memoryDevice = "/machine/peripheral/mem"

func (m *machine) AddMemory(ctx context.Context, bytes int64) error {
	return m.monitor.call(ctx, "qom-set", object{"path": memoryDevice, "property": "requested-size", "value": bytes}, nil)
}

func (m *machine) AddedMemory(ctx context.Context) (bytes int64, err error) {
	err = m.monitor.call(ctx, "qom-get", object{"path": memoryDevice, "property": "size"}, &bytes)
	return bytes, err
}
