package appliance

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/debian"
	"github.com/kilnvm/kiln/test/testenv"
)

// emulator returns the /usr of Debian's QEMU, firmware and iPXE. Like the lab, the
// suite brings its own, because older QEMU breaks nested KVM.
func emulator(t *testing.T) string {
	dir := filepath.Join(home, "emulator-"+debian.Suite)
	unlock, err := cache.Lock(t.Context(), dir)
	must(t, err)
	defer unlock()
	if _, err := os.Stat(dir); err != nil {
		partial := dir + ".partial"
		must(t, os.RemoveAll(partial))
		output(t, exec.Command("mmdebstrap", "--variant=extract", "--include=qemu-system-x86,ovmf,ipxe", debian.Suite, partial, debian.MirrorURL()))
		must(t, os.Rename(partial, dir))
	}
	return filepath.Join(dir, "usr")
}

func qemuCommand(usr string, args ...string) *exec.Cmd {
	libraries := usr + "/lib/x86_64-linux-gnu"
	cmd := exec.Command(libraries+"/ld-linux-x86-64.so.2", append([]string{
		"--library-path", libraries, usr + "/bin/qemu-system-x86_64", "-L", usr + "/share/qemu",
		"-nodefaults", "-no-user-config", "-display", "none",
		// One processor, since nested KVM is not dependable with more.
		"-accel", "tcg", "-cpu", "EPYC,+svm,+npt,check=off", "-smp", "1", "-m", "3G",
		"-device", "virtio-rng-pci",
	}, args...)...)
	cmd.Env = append(os.Environ(), "QEMU_MODULE_DIR="+libraries+"/qemu")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// startTPM runs a TPM whose state is in dir until QEMU leaves it, and returns
// QEMU's arguments for it.
func startTPM(t *testing.T, dir string) []string {
	socket := filepath.Join(t.TempDir(), "tpm")
	cmd := exec.Command(testenv.Program(t, "swtpm"), "socket", "--tpm2", "--terminate", "--tpmstate", "dir="+dir, "--ctrl", "type=unixio,path="+socket)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() })
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		if _, err := os.Stat(socket); err == nil {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("swtpm has not started: %v", err)
		}
	}
	return []string{"-chardev", "socket,id=tpm,path=" + socket, "-tpmdev", "emulator,id=tpm,chardev=tpm", "-device", "tpm-tis,tpmdev=tpm"}
}

// newDisk returns a sparse disk that begins with the file from, if one is named.
func newDisk(t *testing.T, from string, size int64) string {
	path := filepath.Join(tempDir(t), "disk")
	if from == "" {
		must(t, os.WriteFile(path, nil, 0o600))
	} else {
		output(t, exec.Command("cp", "--sparse=always", from, path))
	}
	must(t, os.Truncate(path, size))
	return path
}
