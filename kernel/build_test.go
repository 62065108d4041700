package kernel

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/debian/debiantest"
)

const (
	keepOptions = "cp $(KCONFIG_ALLCONFIG) .config"
	link        = "cp image vmlinux"
)

// sourceTree returns a tarball whose makefile has the two given recipes.
func sourceTree(t *testing.T, release, configure, compile string) []byte {
	for _, program := range []string{"make", "tar", "xz"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed", program)
		}
	}
	original := requireTools
	requireTools = func() error { return nil }
	t.Cleanup(func() { requireTools = original })
	return debiantest.XZ(t, debiantest.Tar(t, map[string][]byte{
		"/linux/Kconfig":  nil,
		"/linux/image":    vmlinux(release),
		"/linux/Makefile": []byte("alldefconfig:\n\t" + configure + "\nvmlinux:\n\t" + compile + "\n"),
	}))
}

func TestBuildCompilesEachSourceOnce(t *testing.T) {
	o := emptyCache(t)
	compiles := filepath.Join(t.TempDir(), "compiles")
	t.Setenv("COMPILES", compiles)
	t.Setenv("MAKEFLAGS", "n") // from an outer `make -n`
	const counted = link + ` && printf x >>"$$COMPILES"`
	debiantest.Serve(t, debiantest.Package{Name: sourcePackage, Version: "6.12.1-1", Files: map[string][]byte{
		"/usr/src/linux-source-6.12.tar.xz": sourceTree(t, "6.12.1-kiln", keepOptions, counted),
	}})
	own := tempFile(t, "my linux:2.tar.xz", sourceTree(t, "6.12.2-kiln", keepOptions, counted))
	if k := Tuned(o); k != nil {
		t.Fatalf("an empty cache has %+v", k)
	}

	for _, step := range []struct{ source, release, compiles string }{
		{"", "6.12.1-kiln", "x"}, {"", "6.12.1-kiln", "x"}, {own, "6.12.2-kiln", "xx"}, {"", "6.12.1-kiln", "xx"},
	} {
		o.Source = step.source
		built, err := Build(t.Context(), o)
		if err != nil {
			t.Fatal(err)
		}
		found, err := Find(t.Context(), Options{CacheDir: o.CacheDir})
		count, _ := os.ReadFile(compiles)
		if err != nil || found.Path != built.Path || found.Flavor != "tuned" || found.Release != step.release || string(count) != step.compiles {
			t.Fatalf("%+v: built %+v, found %+v (%v), compiles %q", step, built, found, err, count)
		}
	}
}

func TestFailedBuildSaysWhyAndKeepsNothing(t *testing.T) {
	for want, tarball := range map[string][]byte{
		"CONFIG_TUN is n, not y":  sourceTree(t, "6.12.1", "grep -v CONFIG_TUN= kiln.config >.config", link),
		"CONFIG_SWAP is y, not n": sourceTree(t, "6.12.1", keepOptions+"; echo CONFIG_SWAP=y >>.config", link),
		"main.c: error":           sourceTree(t, "6.12.1", keepOptions, "@echo main.c: error >&2; yes '  CC x.o' | head -99; false"),
		"not an intact ELF":       sourceTree(t, "6.12.1", keepOptions, "touch vmlinux"),
		"no Kconfig":              debiantest.XZ(t, debiantest.Tar(t, map[string][]byte{"/readme": nil})),
		"tar --extract":           []byte("not an archive"),
	} {
		t.Run(want, func(t *testing.T) {
			o := emptyCache(t)
			o.Source = tempFile(t, "linux.tar.xz", tarball)
			_, err := Build(t.Context(), o)
			wantError(t, err, want)
			if k := Tuned(o); k != nil {
				t.Errorf("cached %+v", k)
			}
		})
	}
}

func TestBuildChecksToolsBeforeTheNetwork(t *testing.T) {
	mirror := debiantest.Serve(t)
	t.Setenv("PATH", "")
	_, err := Build(t.Context(), emptyCache(t))
	wantError(t, err, "apt-get install -y --no-install-recommends bc bison flex gcc")
	if n := mirror.Requests(); n > 0 {
		t.Errorf("made %d requests", n)
	}
}

func TestCancelEndsTheCompilers(t *testing.T) {
	o := emptyCache(t)
	started := filepath.Join(t.TempDir(), "started")
	o.Source = tempFile(t, "linux.tar.xz", sourceTree(t, "6.12.1", keepOptions, "touch "+started+"; sleep 3600; true"))
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		for _, err := os.Stat(started); err != nil && ctx.Err() == nil; _, err = os.Stat(started) {
			time.Sleep(10 * time.Millisecond)
		}
	}()
	// Build reads make's output to its end, so a surviving sleep would hang it.
	if _, err := Build(ctx, o); !errors.Is(err, context.Canceled) {
		t.Fatalf("error = %v", err)
	}
}

func TestFragmentsSetEachOptionOnce(t *testing.T) {
	seen := map[string]bool{}
	for line := range strings.Lines(tunedConfig()) {
		options := parseConfig(line)
		if len(options) == 0 && (strings.Contains(line, "CONFIG_") || line != "\n" && line[0] != '#') {
			t.Errorf("Kconfig would ignore %q", line)
		}
		for name, value := range options {
			if seen[name] || value == "m" {
				t.Errorf("%s is set twice, or is a module", name)
			}
			seen[name] = true
		}
	}
	if !seen["CONFIG_VIRTIO_BLK"] {
		t.Error("the fragments are not embedded")
	}
}
