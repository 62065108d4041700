package doctor

import (
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// A developer's machine gathers packages, so one that a make target forgets shows
// only on a fresh machine, unless the source is read for the programs that it runs.
func TestEachSuiteInstallsTheProgramsThatItRuns(t *testing.T) {
	// Part of every system, of the toolchain or of test/tools.sh, or else a name
	// that a test expects not to find.
	given := strings.Fields("bash cmp cp dd dpkg etcd git go grep kiln kube-apiserver kube-controller-manager ldd make mount nonesuch promtool setarch setpriv sh sha256sum systemd-analyze tar unshare vault weed")
	packageOf := map[string]string{
		"busybox": "busybox-static", "debugfs": "e2fsprogs", "mke2fs": "e2fsprogs",
		"mkfs.xfs": "xfsprogs", "setcap": "libcap2-bin", "ssh": "openssh-client", "xz": "xz-utils",
	}
	runs := regexp.MustCompile(`\b(?:exec\.Command(?:Context)?|exec\.LookPath|[pP]rogram)\((?:[\w.()]+, )?"(\w[\w.-]*)"`)
	repository, seen := os.DirFS("../.."), 0
	err := fs.WalkDir(repository, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !isTestCode(path) {
			return err
		}
		source, err := fs.ReadFile(repository, path)
		if err != nil {
			return err
		}
		need := needOf(path, source)
		packages, err := packagesFor(need)
		for _, match := range runs.FindAllSubmatch(source, -1) {
			seen++
			name := string(match[1])
			if !slices.Contains(given, name) && !slices.Contains(packages, name) && !slices.Contains(packages, packageOf[name]) {
				t.Errorf("%s runs %s, which the need %q does not install", path, name, need)
			}
		}
		return err
	})
	if err != nil || seen == 0 {
		t.Fatalf("found %d programs: %v", seen, err)
	}
}

var notQuick = regexp.MustCompile(`testenv\.Slow\(|sdkFolder\(|func Benchmark`)

// needOf returns the need of the first make target that runs the code in a file.
func needOf(path string, source []byte) Need {
	switch {
	case strings.HasPrefix(path, "test/appliance/"):
		return NeedTestHost
	case strings.HasPrefix(path, "test/install/"):
		return NeedTestInstall
	case strings.HasPrefix(path, "test/lab/"):
		return NeedLab
	case strings.HasPrefix(path, "cluster/kubernetes/test/"):
		return NeedTestAll
	case notQuick.Match(source), path == "test/testimage/registry.go": // only slow tests start a registry
		return NeedTestAll
	}
	return NeedTest
}

func isTestCode(path string) bool {
	return strings.HasSuffix(path, ".go") && strings.Contains(path, "test") && !strings.HasPrefix(path, "internal/doctor/")
}
