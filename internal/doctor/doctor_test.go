package doctor

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/kilnvm/kiln/internal/cgroup"
)

var (
	bareMetal = host{root: true}
	cloudVM   = host{root: true, kvm: errors.New("no vmx")}
	laptop    = host{kvm: errors.New("no access"), namespaces: errors.New("no namespaces")}
)

// standOn makes the test run on h, with nothing on PATH and no terminal. It
// returns the folder that is PATH.
func standOn(t *testing.T, h host) (bin string) {
	originalProbe, originalTerminal := probeHost, onTerminal
	probeHost, onTerminal = func() host { return h }, func() bool { return false }
	t.Cleanup(func() { probeHost, onTerminal = originalProbe, originalTerminal })
	bin = t.TempDir()
	t.Setenv("PATH", bin)
	t.Setenv("KILN_CACHE_DIR", t.TempDir())
	t.Setenv("KILN_FIRECRACKER", "")
	t.Setenv("KILN_FIRECRACKER_SHA256", "")
	t.Setenv("KILN_FIRECRACKER_RELEASE_URL", "unset:")
	return bin
}

func TestFindingsSayWhatTheyCostAndHowToMend(t *testing.T) {
	standOn(t, laptop)
	data := t.TempDir()
	status := map[string]Status{}
	for _, f := range Check(t.Context(), Options{DataDir: filepath.Join(data, "not", "yet")}) {
		if good := f.Status == OK; f.Found == "" || good != (f.Cost == "") || good != (f.Remedy == "") || status[f.Name] != "" {
			t.Errorf("incomplete or repeated: %+v", f)
		}
		status[f.Name] = f.Status
	}
	for name, want := range map[string]Status{
		"kvm": Warn, "root": Warn, "namespaces": Warn, "firecracker": Warn, "kernel": Warn, "qemu": Fail, "kiln-guest": Fail,
	} {
		if status[name] != want {
			t.Errorf("%s is %q, want %q", name, status[name], want)
		}
	}
	if left, _ := os.ReadDir(data); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestKernelSettings(t *testing.T) {
	const mounts, controllers = "proc/self/mounts", "sys/fs/cgroup/cgroup.controllers"
	const v2 = "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n"
	type files map[string]string
	weighs := func(on bool) func(fs.FS) Finding {
		return func(sys fs.FS) Finding {
			return checkIOWeights(sys, []cgroup.Disk{{Name: "sda", Number: "8:0", Weighs: on}})
		}
	}
	for name, c := range map[string]struct {
		check  func(fs.FS) Finding
		files  files
		remedy string
	}{
		"v2":        {checkCgroup, files{mounts: v2, controllers: "cpuset cpu io memory pids\n"}, ""},
		"no memory": {checkCgroup, files{mounts: v2, controllers: "cpu pids\n"}, "cgroup_disable"},
		"read-only": {checkCgroup, files{mounts: strings.Replace(v2, "rw", "ro", 1)}, "writable"},
		"hybrid":    {checkCgroup, files{mounts: "tmpfs /sys/fs/cgroup tmpfs ro 0 0\ncgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n"}, "unified_cgroup"},
		"unfavored": {checkFavorDynMods, files{mounts: v2}, "remount,rw,nsdelegate,favordynmods"},
		"favored":   {checkFavorDynMods, files{mounts: strings.Replace(v2, "rw", "rw,favordynmods", 1)}, ""},
		"no io":     {weighs(true), files{controllers: "cpu memory pids\n"}, "IOCOST"},
		"no iocost": {weighs(false), files{controllers: "cpu io\n"}, "echo 8:0 enable=1 > /sys/fs/cgroup/io.cost.qos"},
		"iocost":    {weighs(true), files{controllers: "cpu io\n"}, ""},
		"no swap":   {checkSwap, files{"proc/swaps": "Filename Type\n"}, ""},
		"swap":      {checkSwap, files{"proc/swaps": "Filename Type\n/swap file\n"}, "swapoff"},
		"no KSM":    {checkKSM, nil, ""},
		"KSM":       {checkKSM, files{"sys/kernel/mm/ksm/run": "1\n"}, "ksm/run"},
		"no SMT":    {checkSMT, files{"sys/devices/system/cpu/smt/active": "0\n"}, ""},
		"SMT":       {checkSMT, files{"sys/devices/system/cpu/smt/active": "1\n"}, "nosmt"},
	} {
		sys := fstest.MapFS{}
		for name, content := range c.files {
			sys[name] = &fstest.MapFile{Data: []byte(content)}
		}
		if f := c.check(sys); (f.Status == OK) != (c.remedy == "") || !strings.Contains(f.Remedy, c.remedy) {
			t.Errorf("%s: %+v", name, f)
		}
	}
}

func TestDataFolder(t *testing.T) {
	for free, want := range map[uint64]Status{1 << 30: Fail, 5 << 30: Warn, 50 << 30: OK} {
		if f := gradeSpace("/data", free); f.Status != want {
			t.Errorf("%+v, want %s", f, want)
		}
	}
	if f := checkReflink(filepath.Join(os.DevNull, "data")); f.Status != Fail {
		t.Errorf("an impossible folder: %+v", f)
	}
}
