package host

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostsetup"
	"github.com/kilnvm/kiln/internal/hostcheck"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/systemd"
)

var programs = []string{"kiln", "kiln-guest"}

// cmdline is the kernel's command line, less the root's hash.
var cmdline = []string{
	"console=tty0", "console=ttyS0,115200",
	// A restart is how a slot that cannot boot gives way to the other.
	"panic=10",
	// What Firecracker asks of its host. Console messages slow each restore,
	// sibling threads leak between tenants, and a new VM waits to join its cgroup.
	"quiet", "loglevel=1", "nosmt", "cgroup_favordynmods=true",
	// A start is over before another governor would have raised the clock. The node places
	// each VM itself, and the balancer's scans would have guests fault their memory in again.
	"cpufreq.default_governor=performance", "numa_balancing=disable",
}

// assemble makes the folder root in the work folder.
func (b *build) assemble(ctx context.Context) error {
	b.Progress("assembling the root")
	if err := finish(ctx, shell(ctx, `cp -al "$1/root" "$2" && ln "$1"/boot/vmlinuz-* "$2/vmlinuz"`, b.trees.dir, b.trees.work)); err != nil {
		return err
	}
	root, err := os.OpenRoot(b.work("root"))
	if err != nil {
		return err
	}
	defer root.Close()
	t := tree{root}
	if err := errors.Join(b.addKiln(t), b.addGuestKernel(t)); err != nil {
		return err
	}
	if err := b.addBase(ctx, t); err != nil {
		return err
	}
	prepare := shell(ctx, script("prepare"), slices.Concat(systemd.Enabled, systemd.EnabledOnAppliance)...)
	prepare.SysProcAttr.Chroot, prepare.Dir = root.Name(), "/"
	prepare.Env = append(prepare.Env, "VERSION="+b.Version)
	if err := finish(ctx, prepare); err != nil || b.Files == "" {
		return err
	}
	return t.overlay(".", os.DirFS(b.Files), fs.FileMode.Perm)
}

func (b *build) addKiln(t tree) error {
	files, err := fs.Sub(recipe, "recipe/files")
	if err != nil {
		return err
	}
	const units = "usr/lib/systemd/system"
	errs := []error{
		t.overlay(".", files, plain), t.overlay(units, systemd.Units, plain), t.overlay(units, systemd.Appliance, plain),
		t.put("init", 0o755, strings.NewReader(script("init"))),
		t.copy("usr/bin/firecracker", 0o755, b.firecracker.Path), t.copy("usr/bin/jailer", 0o755, b.firecracker.Jailer),
	}
	for _, name := range programs {
		errs = append(errs, t.copy("usr/bin/"+name, 0o755, filepath.Join(b.Programs, name)))
	}
	for _, name := range hostcheck.Suites {
		if suite := filepath.Join(b.Programs, name); hostinfo.IsStatic(suite) {
			errs = append(errs, t.copy("usr/lib/kiln/"+name, 0o755, suite))
		} else {
			b.Progress("leaving out " + name + ", which `kiln host check` runs; `make suites` builds it")
		}
	}
	var earlier []string
	for _, release := range b.earlier {
		dir := "usr/lib/kiln/firecracker-" + release.Version
		errs, earlier = append(errs, t.copy(dir+"/firecracker", 0o755, release.Path), t.copy(dir+"/jailer", 0o755, release.Jailer)), append(earlier, "/"+dir+"/firecracker")
	}
	// An appliance never falls back to the emulator.
	defaults, err := toml.Marshal(map[string]any{"vmm": "firecracker", "firecracker": "/usr/bin/firecracker", "earlier_firecrackers": earlier})
	errs = append(errs, err, t.put("."+hostsetup.DefaultsFile, 0o644, bytes.NewReader(defaults)))
	for i, key := range b.trusted {
		errs = append(errs, t.put(fmt.Sprintf(".%s/%d.pem", bootslot.KeyDir, i), 0o644, bytes.NewReader(bootslot.EncodePublicKey(key))))
	}
	return errors.Join(errs...)
}

// addGuestKernel copies the kernel's entry of the cache and the links by which it
// is found, so that the host's node and doctor see it as they do here.
func (b *build) addGuestKernel(t tree) error {
	const dir = "usr/lib/kiln/kernel"
	cached, name := filepath.Split(b.guestKernel)
	if err := t.overlay(path.Join(dir, name), os.DirFS(b.guestKernel), plain); err != nil {
		return err
	}
	entries, err := os.ReadDir(cached)
	for _, entry := range entries {
		if target, _ := os.Readlink(filepath.Join(cached, entry.Name())); target == name {
			err = errors.Join(err, t.Symlink(target, path.Join(dir, entry.Name())))
		}
	}
	return err
}

func (b *build) addBase(ctx context.Context, t tree) error {
	const disk = "usr/lib/kiln/base.ext4"
	image, err := rootfs.Build(ctx, b.BaseImage, filepath.Join(t.Name(), disk), rootfs.Options{})
	if err != nil {
		return err
	}
	described, err := json.Marshal(image)
	return errors.Join(err, t.Chmod(disk, 0o644), t.put("usr/lib/kiln/base.json", 0o644, bytes.NewReader(described)))
}

// pack runs recipe/pack, and completes the release.
func (b *build) pack(ctx context.Context) error {
	b.Progress("packing the root and the kernel")
	for name, content := range b.secureBoot {
		if err := os.WriteFile(b.work(name), content, 0o600); err != nil {
			return err
		}
	}
	if err := b.trees.inTools(ctx, script("pack"), "CMDLINE="+strings.Join(cmdline, " ")+" "+b.Cmdline); err != nil {
		return err
	}
	kernels, err := os.ReadDir(b.work("root/usr/lib/modules"))
	if err != nil {
		return err
	}
	hash, err := os.ReadFile(b.work("root.hash"))
	b.release.RootHash, b.release.HostKernel = string(hash), hostinfo.Series(kernels[0].Name())
	return err
}

// A tree is a root in the making. Its files are hard links to the cache, so they
// are replaced and never written to. No link leads a write out of it.
type tree struct{ *os.Root }

func plain(fs.FileMode) fs.FileMode { return 0o644 }

// overlay copies source to dir, with the modes that mode makes of its files'.
func (t tree) overlay(dir string, source fs.FS, mode func(fs.FileMode) fs.FileMode) error {
	return fs.WalkDir(source, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		to := path.Join(dir, name)
		switch info, err := entry.Info(); {
		case err != nil:
			return err
		case info.IsDir():
			return t.mkdir(to)
		case info.Mode().Type() == fs.ModeSymlink:
			target, err := fs.ReadLink(source, name)
			if err := errors.Join(err, t.removeIfExists(to)); err != nil {
				return err
			}
			return t.Symlink(target, to)
		case !info.Mode().IsRegular():
			return fmt.Errorf("%s is not a file, a folder or a link", name)
		default:
			f, err := source.Open(name)
			if err != nil {
				return err
			}
			defer f.Close()
			return t.put(to, mode(info.Mode()), f)
		}
	})
}

// mkdir is MkdirAll, whatever the umask.
func (t tree) mkdir(name string) error {
	if _, err := t.Stat(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := t.mkdir(path.Dir(name)); err != nil {
		return err
	}
	return errors.Join(t.Mkdir(name, 0o755), t.Chmod(name, 0o755))
}

func (t tree) removeIfExists(name string) error {
	if err := t.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return t.mkdir(path.Dir(name))
}

func (t tree) put(name string, mode fs.FileMode, content io.Reader) error {
	if err := t.removeIfExists(name); err != nil {
		return err
	}
	f, err := t.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Chmod(mode), f.Close())
}

func (t tree) copy(name string, mode fs.FileMode, source string) error {
	f, err := os.Open(source)
	if err != nil {
		return err
	}
	defer f.Close()
	return t.put(name, mode, f)
}
