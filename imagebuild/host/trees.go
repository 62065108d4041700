package host

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/debian"
)

//go:embed recipe
var recipe embed.FS

func script(name string) string {
	text, err := recipe.ReadFile("recipe/" + name)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// environment is all that the recipe's scripts inherit, so that the builder does
// not show in the image. Every file gets the date in it.
var environment = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL=C", "SOURCE_DATE_EPOCH=1735689600"}

// trees is the cache's copy of what recipe/bootstrap makes, held for one build.
type trees struct {
	dir string
	// work lies inside the tools, which can thus reach it without a mount.
	work   string
	unlock func()
}

// openTrees makes the trees unless the cache has them for these packages and for
// Debian's mirror as it is now, so an image never misses a security update.
func openTrees(ctx context.Context, cacheDir string, packages []string, progress func(string)) (_ *trees, err error) {
	packages = slices.Compact(slices.Sorted(slices.Values(packages)))
	sum := sha256.Sum256(fmt.Append(nil, script("bootstrap"), environment, debian.Suite, packages))
	home, err := cache.Path(cacheDir, "appliance", fmt.Sprintf("%x", sum[:8]))
	if err != nil {
		return nil, err
	}
	unlock, err := cache.Lock(ctx, home)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			unlock()
		}
	}()
	state, err := debian.MirrorState(ctx, filepath.Dir(home))
	if err != nil {
		return nil, err
	}
	t := &trees{dir: filepath.Join(home, state), work: filepath.Join(home, state, "tools", "work"), unlock: unlock}
	if _, err := os.Stat(t.dir); err != nil {
		progress("building Debian " + debian.Suite + " with mmdebstrap; this takes some minutes, once")
		// Only root may reach the trees' setuid programs and device nodes.
		if err := errors.Join(os.RemoveAll(home), os.Mkdir(home, 0o700)); err != nil {
			return nil, err
		}
		if err := bootstrap(ctx, t.dir, packages, progress); err != nil {
			return nil, err
		}
	}
	return t, errors.Join(os.RemoveAll(t.work), os.Mkdir(t.work, 0o700))
}

func (t *trees) close() {
	_ = os.RemoveAll(t.work)
	t.unlock()
}

// bootstrap makes dir appear whole or not at all.
func bootstrap(ctx context.Context, dir string, packages []string, progress func(string)) error {
	partial := dir + ".partial"
	if err := os.Mkdir(partial, 0o755); err != nil {
		return err
	}
	defer os.RemoveAll(partial)
	keys, err := debian.Keyring(ctx, partial, progress)
	if err != nil {
		return err
	}
	// Not in the cache: apt reads this under another uid.
	keyring, err := os.CreateTemp("", "kiln-keyring-*.gpg")
	if err != nil {
		return err
	}
	defer os.Remove(keyring.Name())
	_, err = keyring.Write(keys)
	if err := errors.Join(err, keyring.Chmod(0o644), keyring.Close()); err != nil {
		return err
	}
	cmd := shell(ctx, script("bootstrap"), packages...)
	cmd.Dir = partial
	cmd.Env = append(cmd.Env, "SUITE="+debian.Suite, "MIRROR="+debian.MirrorURL(), "SECURITY_MIRROR="+debian.SecurityMirrorURL(), "KEYRING="+keyring.Name())
	cmd.Env = append(cmd.Env, debian.ProxyEnvironment()...)
	if err := finish(ctx, cmd); err != nil {
		return err
	}
	syscall.Sync()
	return os.Rename(partial, dir)
}

// inTools runs a script in the work folder, with the tools as its root.
func (t *trees) inTools(ctx context.Context, text string, env ...string) error {
	cmd := shell(ctx, text)
	cmd.SysProcAttr.Chroot, cmd.Dir = filepath.Dir(t.work), "/work"
	cmd.Env = append(cmd.Env, env...)
	return finish(ctx, cmd)
}

func shell(ctx context.Context, text string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "/bin/sh", append([]string{"-ec", text, "sh"}, args...)...)
	cmd.Env = slices.Clone(environment)
	// mmdebstrap cleans up on an interrupt to its whole group, as from a terminal.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGINT}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	cmd.WaitDelay = time.Minute
	return cmd
}

// finish runs cmd, and explains a failure by its last lines.
func finish(ctx context.Context, cmd *exec.Cmd) error {
	// Pdeathsig fires when the starting thread ends, so keep it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	log, err := cmd.CombinedOutput()
	if err == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	lines := strings.Split(string(bytes.TrimSpace(log)), "\n")
	return fmt.Errorf("%w\n%s", err, strings.Join(lines[max(0, len(lines)-20):], "\n"))
}
