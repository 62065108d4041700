package appliance

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/imagebuild/host"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// emulatedArgs suit a kernel to the emulator, as test/lab explains, and copy the
// journal to the console.
func emulatedArgs(t *testing.T) string {
	info, err := os.ReadFile("/proc/cpuinfo")
	must(t, err)
	match := regexp.MustCompile(`(?m)^bogomips\s*: ([0-9.]+)$`).FindSubmatch(info)
	if match == nil {
		t.Fatal("/proc/cpuinfo has no bogomips, from which to tell the TSC's rate")
	}
	bogomips, _ := strconv.ParseFloat(string(match[1]), 64)
	return fmt.Sprintf("tsc_early_khz=%.0f tsc=reliable no_timer_check nowatchdog rcupdate.rcu_cpu_stall_suppress=1 ", bogomips*500) +
		"mitigations=off init_on_alloc=0 audit=0 cryptomgr.notests kvm.halt_poll_ns=0 loglevel=3 " +
		"modprobe.blacklist=aesni_intel,ghash_clmulni_intel,sha1_ssse3,sha512_ssse3,crct10dif_pclmul,pcspkr,lpc_ich " +
		"systemd.journald.forward_to_console=1 systemd.show_status=0 systemd.service_watchdogs=0 systemd.default_timeout_start_sec=600"
}

// An image is the folder that `kiln host build` wrote.
type image struct {
	dir string
	bootslot.Release
}

func (im image) file(name string) string { return filepath.Join(im.dir, name) }

// shelf holds the images and their keys. With KILN_TEST_IMAGES, it outlasts the run.
func shelf() string { return cmp.Or(os.Getenv("KILN_TEST_IMAGES"), scratch) }

// build returns the release called version, which is built once in a run. All
// are signed with one key, unless the flags name another.
func build(t *testing.T, version string, flags ...string) image {
	t.Helper()
	return buildFrom(t, binDir, version, flags...)
}

// buildFrom is build with the programs in the folder bin.
func buildFrom(t *testing.T, bin, version string, flags ...string) image {
	t.Helper()
	wanted(t)
	im := image{dir: filepath.Join(shelf(), "image-"+version)}
	if _, err := os.Stat(im.file("SHA256SUMS")); err != nil {
		start := time.Now()
		output(t, buildCommand(t, bin, im.dir, version, flags...))
		t.Logf("built %s in %.0f s", version, time.Since(start).Seconds())
	}
	described, err := os.ReadFile(im.file("release.json"))
	must(t, errors.Join(err, json.Unmarshal(described, &im.Release)))
	return im
}

func buildCommand(t *testing.T, bin, dir, version string, flags ...string) *exec.Cmd {
	return exec.Command(filepath.Join(bin, "kiln"), append([]string{
		"host", "build", "--output", dir, "--version", version,
		"--signing-key", signingKey(t, "partner"), "--cmdline", emulatedArgs(t),
	}, flags...)...)
}

// small is build with BusyBox as the template base, which halves the root.
func small(t *testing.T, version, outputs string, flags ...string) image {
	t.Helper()
	wanted(t)
	return build(t, version, append([]string{"--only", outputs, "--base", vmmtest.Busybox(t)}, flags...)...)
}

// bundle returns the path of a small release's update bundle.
func bundle(t *testing.T, version string, flags ...string) string {
	t.Helper()
	return small(t, version, "bundle", flags...).file("kiln.bundle")
}

func signingKey(t *testing.T, owner string) string {
	path := filepath.Join(shelf(), owner+".pem")
	_, err := host.EnsureSigningKey(path)
	must(t, err)
	return path
}

// files returns a folder for --files. A content that begins with #! is a program.
func files(t *testing.T, contents map[string]string) string {
	dir := t.TempDir()
	for name, content := range contents {
		mode := os.FileMode(0o644)
		if strings.HasPrefix(content, "#!") {
			mode = 0o755
		}
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), mode))
	}
	return dir
}
