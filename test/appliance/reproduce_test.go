package appliance

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// The second build has a cache of its own, so it installs Debian anew.
func TestTwoBuildsGiveOneRootHash(t *testing.T) {
	wanted(t)
	base := vmmtest.Busybox(t)
	first := output(t, buildCommand(t, binDir, tempDir(t), "1", "--only", "bundle", "--base", base))

	shared, err := cache.Dir()
	must(t, err)
	fresh := tempDir(t)
	for _, input := range []string{"kernel", "firecracker"} {
		must(t, os.Symlink(filepath.Join(shared, input), filepath.Join(fresh, input)))
	}
	again := buildCommand(t, binDir, tempDir(t), "1", "--only", "bundle", "--base", base)
	again = exec.Command("sh", append([]string{"-c", `umask 077 && exec "$@"`, "sh"}, again.Args...)...)
	again.Env = append(os.Environ(), "KILN_CACHE_DIR="+fresh, "TZ=Asia/Tokyo")
	if second := output(t, again); second != first || len(first) != 64 {
		t.Errorf("the root hashes are %q and %q", first, second)
	}
}

func TestAPartnersPackage(t *testing.T) {
	im := small(t, "package", "bundle", "--package", "nvme-cli")
	list, err := os.ReadFile(im.file("packages.tsv"))
	must(t, err)
	contains(t, "the list of packages", string(list), "\nnvme-cli\t", "\nlibnvme", "\nlinux-image-", "\nintel-microcode\t")
}
