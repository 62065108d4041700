package install

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestTheAWSTemplateIsValid(t *testing.T) {
	wanted(t)
	// Any file stands in for the package. Validation reaches no network.
	validate := inCheckout(t, testenv.Program(t, "packer"), "validate", "-var", "deb=LICENSE", "packer/aws")
	validate.Env = append(validate.Env, "CHECKPOINT_DISABLE=1", "AWS_EC2_METADATA_DISABLED=true")
	output(t, validate)
}

func TestPackersImageServes(t *testing.T) {
	wanted(t)
	stock, dir := stockDisk(t), t.TempDir()
	build := inCheckout(t, "packer/build", pack(t, dir, "1.0", "-tarball=false"),
		"-var", "image="+stock, "-var", "image_checksum=none", "-var", "accelerator=tcg", "-var", "output="+dir+"/image")
	build.Env = append(build.Env, "PACKER_CACHE_DIR="+dir, "PACKER_NO_COLOR=1")
	build.Stdout, build.Stderr = t.Output(), t.Output()
	check(t, build.Run())

	example, err := os.ReadFile(checkout + "/packer/user-data.yaml")
	check(t, err)
	userData := strings.Replace(string(example), `"HASH"`, `"`+operatorHash+`"
      sandbox.start_timeout = "10m"
      pool.slots = 1`, 1) + "ssh_genkeytypes: [ed25519]\n"
	check(t, os.WriteFile(dir+"/user-data", []byte(userData), 0o600))
	check(t, os.WriteFile(dir+"/meta-data", []byte("instance-id: first\n"), 0o600))
	output(t, exec.Command(testenv.Program(t, "genisoimage"), "-quiet", "-J", "-r", "-V", "cidata", "-o", dir+"/seed.iso", dir+"/user-data", dir+"/meta-data"))

	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	check(t, l.Close())
	machine := nestingQEMU(t, "-drive", "if=virtio,cache=unsafe,file="+dir+"/image/kiln.qcow2", "-drive", "if=virtio,format=raw,readonly=on,file="+dir+"/seed.iso",
		"-netdev", "user,id=net,restrict=on,ipv6=off,hostfwd=tcp:"+l.Addr().String()+"-:7070", "-device", "virtio-net-pci,netdev=net,romfile=",
		"-serial", "file:"+dir+"/console", "-monitor", "stdio", "-no-shutdown")
	monitor, err := machine.StdinPipe()
	check(t, err)
	machine.Stderr = t.Output()
	check(t, machine.Start())
	console := func() string {
		text, _ := os.ReadFile(dir + "/console")
		return string(text)
	}
	defer func() {
		_, _ = machine.Process.Kill(), machine.Wait()
		if text := console(); t.Failed() {
			t.Logf("the console ends with:\n%s", text[max(0, len(text)-4000):])
		}
	}()
	var c *api.Client
	eventually(t, "the node", func(ctx context.Context) (err error) {
		shown := regexp.MustCompile(`Kiln's fingerprint is (\w{64})`).FindStringSubmatch(console())
		if shown == nil {
			return errors.New("the console shows no fingerprint")
		}
		if c, err = api.NewClient("https://"+l.Addr().String(), operatorKey, api.WithFingerprint(shown[1])); err == nil {
			_, err = c.Node(ctx)
		}
		return err
	})
	w := newWitness(t, c, "firecracker")

	fmt.Fprintln(monitor, "system_powerdown")
	eventually(t, "the host to shut down", func(context.Context) error {
		if !strings.Contains(console(), "reboot: Power down") {
			return fmt.Errorf("it has not")
		}
		return nil
	})
	fmt.Fprintln(monitor, "system_reset\ncont")
	w.survives(t, "the host's shutdown and boot")
}

// cached returns an entry of the cache, which create makes if it is missing.
func cached(t *testing.T, name string, create func(path string)) string {
	dir, err := cache.Dir()
	check(t, err)
	path := filepath.Join(dir, "install-test", name)
	unlock, err := cache.Lock(t.Context(), path)
	check(t, err)
	defer unlock()
	if _, err := os.Stat(path); err != nil {
		check(t, os.RemoveAll(path+".partial"))
		create(path + ".partial")
		check(t, os.Rename(path+".partial", path))
	}
	return path
}

func stockDisk(t *testing.T) string {
	recipe, err := os.ReadFile("stock-disk")
	check(t, err)
	info, err := os.ReadFile("/proc/cpuinfo")
	check(t, err)
	// On x86, Linux derives BogoMIPS from the rate of the time-stamp counter.
	bogomips, err := strconv.ParseFloat(string(regexp.MustCompile(`(?m)^bogomips\s*: (.*)$`).FindSubmatch(info)[1]), 64)
	check(t, err)
	khz := strconv.Itoa(int(bogomips * 500))
	return cached(t, fmt.Sprintf("stock-%.4x-%s.raw", sha256.Sum256(recipe), khz), func(path string) {
		output(t, exec.CommandContext(t.Context(), "./stock-disk", path, khz))
	})
}

// nestingQEMU is Debian 13's emulator, in which KVM works, with one processor.
func nestingQEMU(t *testing.T, args ...string) *exec.Cmd {
	usr := cached(t, "qemu", func(path string) {
		output(t, exec.CommandContext(t.Context(), "mmdebstrap", "--variant=extract", "--include=qemu-system-x86", "trixie", path, "http://deb.debian.org/debian"))
	}) + "/usr"
	libraries := usr + "/lib/x86_64-linux-gnu"
	cmd := exec.Command(libraries+"/ld-linux-x86-64.so.2", append([]string{
		"--library-path", libraries, usr + "/bin/qemu-system-x86_64", "-L", usr + "/share/qemu", "-L", usr + "/share/seabios",
		"-nodefaults", "-no-user-config", "-display", "none", "-machine", "q35,sata=off,smbus=off,smm=off,vmport=off",
		"-accel", "tcg", "-cpu", "EPYC,+svm,+npt,check=off", "-m", "2G", "-device", "virtio-rng-pci",
	}, args...)...)
	cmd.Env = append(os.Environ(), "QEMU_MODULE_DIR="+libraries+"/qemu")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}
