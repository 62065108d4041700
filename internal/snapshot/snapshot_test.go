package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm"
)

func TestAVolumeThatCannotBeLookedUpFailsTheCopy(t *testing.T) {
	if err := CopyVolumes(t.TempDir(), t.TempDir()); err != nil {
		t.Errorf("the copy of no volumes: %v", err)
	}
	// Every lookup below a link to itself fails, as it would on a failing disk.
	src := filepath.Join(t.TempDir(), "loop")
	if err := os.Symlink(src, src); err != nil {
		t.Fatal(err)
	}
	if err := CopyVolumes(t.TempDir(), src); !errors.Is(err, unix.ELOOP) {
		t.Errorf("the copy gives %v, having listed %v", err, vmm.DrivesIn(src))
	}
}
