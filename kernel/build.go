package kernel

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/debian"
	"github.com/kilnvm/kiln/internal/doctor"
)

const (
	series        = "6.12"
	sourcePackage = "linux-source-" + series
)

// requireTools is a variable so that tests can build without a compiler.
var requireTools = func() error { return doctor.Require(doctor.NeedKernel) }

// Build compiles the tuned kernel, unless the cache has one from the same source
// and configuration. From then on, Find returns it. The source is o.Source, or
// else Debian's current package, which takes the network to look up.
//
// make inherits the environment, so a compiler cache on PATH is used.
func Build(ctx context.Context, o Options) (*Kernel, error) {
	k, err := build(ctx, o)
	if err != nil {
		return nil, fmt.Errorf("build the kernel: %w", err)
	}
	return k, nil
}

func build(ctx context.Context, o Options) (*Kernel, error) {
	if err := checkArchitecture(); err != nil {
		return nil, err
	}
	root, err := o.root()
	if err != nil {
		return nil, err
	}
	// With nothing cached a compile is certain, so fail before any download.
	if Tuned(o) == nil {
		if err := requireTools(); err != nil {
			return nil, err
		}
	}
	current := filepath.Join(root, tunedName())
	unlock, err := cache.Lock(ctx, current)
	if err != nil {
		return nil, err
	}
	defer unlock()

	var src source
	if o.Source != "" {
		src, err = localSource(o.Source)
	} else {
		src, err = debianSource(ctx, o, root)
	}
	if err != nil {
		return nil, err
	}
	dir := current + "-" + key(src.sha256)
	k, err := ensure(ctx, dir, func(dir string) (manifest, error) {
		return manifest{Flavor: flavorTuned, Source: src.name}, compile(ctx, o, src, dir)
	})
	if err != nil {
		return nil, err
	}
	next := current + ".next"
	_ = os.Remove(next) // left by a killed process, if it is there at all
	if err := os.Symlink(filepath.Base(dir), next); err != nil {
		return nil, err
	}
	if err := os.Rename(next, current); err != nil {
		return nil, err
	}
	return k, nil
}

// A source is a tarball of Linux that may not have been fetched yet.
type source struct {
	name, sha256 string
	// tarball returns its absolute path, and may use the folder scratch.
	tarball func(scratch string) (string, error)
}

func localSource(path string) (source, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return source{}, err
	}
	f, err := os.Open(path)
	if err != nil {
		return source{}, err
	}
	defer f.Close()
	sum := sha256.New()
	if _, err := io.Copy(sum, f); err != nil {
		return source{}, fmt.Errorf("the source must be a tarball: %w", err)
	}
	return source{
		name:    filepath.Base(path),
		sha256:  hex.EncodeToString(sum.Sum(nil)),
		tarball: func(string) (string, error) { return path, nil },
	}, nil
}

func debianSource(ctx context.Context, o Options, root string) (source, error) {
	o.report("looking up Debian's %s", sourcePackage)
	mirror, err := debian.Open(ctx, "amd64", root, o.Progress)
	if err != nil {
		return source{}, err
	}
	pkg, err := mirror.Package(sourcePackage)
	if err != nil {
		return source{}, err
	}
	tarball := func(scratch string) (path string, err error) {
		err = mirror.Walk(ctx, pkg, func(name string, content io.Reader) error {
			if !strings.HasPrefix(name, "/usr/src/"+sourcePackage+".tar") {
				return nil
			}
			path = filepath.Join(scratch, filepath.Base(name))
			return writeFile(path, content)
		})
		if err == nil && path == "" {
			err = fmt.Errorf("%s holds no source tarball", pkg.Name)
		}
		return path, err
	}
	return source{name: pkg.Name + " " + pkg.Version, sha256: pkg.SHA256, tarball: tarball}, nil
}

// compile leaves the image and its full configuration in dir.
func compile(ctx context.Context, o Options, src source, dir string) error {
	if err := requireTools(); err != nil {
		return err
	}
	if strings.ContainsAny(dir, " :") {
		return fmt.Errorf("the kernel's makefiles cannot work in %q, which has a space or colon; set KILN_CACHE_DIR to another folder", dir)
	}
	work := filepath.Join(dir, "work")
	if err := os.Mkdir(work, 0o755); err != nil {
		return err
	}
	tarball, err := src.tarball(work)
	if err != nil {
		return err
	}
	o.report("unpacking %s", src.name)
	if err := run(ctx, work, nil, "tar", "--extract", "--no-same-owner", "--force-local", "--file", tarball); err != nil {
		return err
	}
	tree, err := findTree(work)
	if err != nil {
		return fmt.Errorf("%s %w", src.name, err)
	}

	o.report("configuring")
	wanted := tunedConfig()
	if err := os.WriteFile(filepath.Join(tree, "kiln.config"), []byte(wanted), 0o644); err != nil {
		return err
	}
	if err := run(ctx, tree, nil, "make", "KCONFIG_ALLCONFIG=kiln.config", "alldefconfig"); err != nil {
		return err
	}
	got, err := os.ReadFile(filepath.Join(tree, ".config"))
	if err != nil {
		return err
	}
	if err := checkConfig(wanted, string(got)); err != nil {
		return err
	}

	jobs := runtime.GOMAXPROCS(0)
	o.report("compiling with %d jobs", jobs)
	if err := run(ctx, tree, compileProgress(o), "make", "-j"+strconv.Itoa(jobs), "vmlinux"); err != nil {
		return err
	}
	return errors.Join(
		os.Rename(filepath.Join(tree, "vmlinux"), filepath.Join(dir, imageFile)),
		os.WriteFile(filepath.Join(dir, "config"), got, 0o644),
		os.RemoveAll(work),
	)
}

// findTree returns the top of the source, which is dir or a folder in it.
func findTree(dir string) (string, error) {
	for _, pattern := range []string{"Kconfig", "*/Kconfig"} {
		if found, _ := fs.Glob(os.DirFS(dir), pattern); len(found) == 1 {
			return filepath.Join(dir, filepath.Dir(found[0])), nil
		}
	}
	return "", errors.New("is not Linux's source: it has no Kconfig file at the top")
}

// expectedObjects is roughly how many files the fragments have make compile.
const expectedObjects = 1540

func compileProgress(o Options) func(line string) {
	objects, start, reported := 0, time.Now(), time.Now()
	return func(line string) {
		if strings.HasPrefix(line, "  CC ") {
			objects++
		}
		if time.Since(reported) >= 15*time.Second {
			reported = time.Now()
			o.report("compiling: about %d%% after %v", min(99, 100*objects/expectedObjects), time.Since(start).Round(time.Second))
		}
	}
}

// run runs a step of the build and passes each line of its output to watch,
// which may be nil. The error of a failed step ends with its last lines.
func run(ctx context.Context, dir string, watch func(line string), name string, args ...string) error {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Env = dir, buildEnvironment()
	// The compilers must be gone before their tree is removed.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	cmd.Stderr = cmd.Stdout
	// Pdeathsig fires when the starting thread ends, so keep it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return err
	}
	var tail []string
	for lines := bufio.NewReader(out); ; {
		line, err := lines.ReadString('\n')
		if watch != nil {
			watch(line)
		}
		// make goes on listing the files of its other jobs after an error.
		if !strings.HasPrefix(line, "  CC ") && !strings.HasPrefix(line, "  AR ") {
			tail = append(tail[max(0, len(tail)-20):], line)
		}
		if err != nil {
			break
		}
	}
	if err := cmd.Wait(); ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		return fmt.Errorf("%s %s: %w\n%s", name, strings.Join(args, " "), err, strings.TrimSpace(strings.Join(tail, "")))
	}
	return nil
}

// buildEnvironment keeps the builder's name and the time out of the image. It
// drops what an outer make or a kernel developer's shell would use to redirect
// the build.
func buildEnvironment() []string {
	redirects := []string{"ARCH", "KBUILD_OUTPUT", "KCONFIG_CONFIG", "MAKEFLAGS", "MAKELEVEL", "MFLAGS"}
	inherited := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return slices.Contains(redirects, name)
	})
	return append([]string{"KBUILD_BUILD_TIMESTAMP=@0", "KBUILD_BUILD_USER=kiln", "KBUILD_BUILD_HOST=kiln"}, inherited...)
}
