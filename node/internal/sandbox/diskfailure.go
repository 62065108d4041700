package sandbox

import (
	"bytes"
	"crypto/rand"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/durable"
)

// A disk that has failed a guest is trusted again after so many probes in a row.
const (
	probeEvery   = 2 * time.Second
	probesToPass = 5
	probeSize    = 1 << 20
)

// watchDisk closes the node to new VMs when its disk fails a guest, until it is seen to work.
// The guest's own sandbox fails like any whose VM has ended.
func (k *housekeeper) watchDisk() {
	l := k.steps
	var probe <-chan time.Time // nil while the disk is trusted
	for passed := 0; ; {
		select {
		case <-l.tasks.life.Done():
			return
		case cause := <-l.launcher.Host.Slots.DiskErrors():
			l.log.Error("the disk has failed a guest; the node is not ready", "error", cause)
			l.room.gate.SetDiskFailure(cause)
			passed = 0
		case <-probe:
			if passed++; probeDisk(l.launcher.Disks.Dir("")) != nil {
				passed = 0
			}
		}
		if probe = time.After(probeEvery); passed == probesToPass {
			l.log.Info("the disk works again")
			l.room.gate.SetDiskFailure(nil)
			probe = nil
		}
	}
}

// probeDisk writes a file in dir, flushes it, and reads it back from the disk.
func probeDisk(dir string) error {
	f, err := os.CreateTemp(dir, "probe")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	written, read := make([]byte, probeSize), make([]byte, probeSize)
	rand.Read(written)
	if _, err := f.Write(written); err != nil {
		return err
	}
	if err := errors.Join(durable.Flush(f), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)); err != nil {
		return err
	}
	if _, err := f.ReadAt(read, 0); err != nil {
		return err
	}
	if !bytes.Equal(read, written) {
		return errors.New("the disk gave back other bytes")
	}
	return nil
}
