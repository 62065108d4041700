package template

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/internal/debian"
	"github.com/kilnvm/kiln/internal/doctor"
)

var packageName = regexp.MustCompile(`^[a-z0-9][a-z0-9+.-]+$`)

// bootstrap runs mmdebstrap and hands the tar that it writes to consume.
func (d debianImage) bootstrap(ctx context.Context, progress func(string), consume func(tree io.Reader) error) error {
	for _, name := range d.packages {
		if !packageName.MatchString(name) {
			return fmt.Errorf("%q cannot name a Debian package; give each name by itself", name)
		}
	}
	if err := doctor.Require(doctor.NeedBase); err != nil {
		return err
	}
	// Not in the cache: apt reads these files under another uid, to which a
	// home folder may be closed.
	scratch, err := os.MkdirTemp("", "kiln-base-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	mode, err := chooseBaseMode(ctx, scratch, d.wantsProc)
	if err != nil {
		return err
	}
	keys, err := debian.Keyring(ctx, scratch, progress)
	if err != nil {
		return err
	}
	keyring := filepath.Join(scratch, "keyring.gpg")
	if err := errors.Join(os.WriteFile(keyring, keys, 0o644), os.Chmod(keyring, 0o644), os.Chmod(scratch, 0o755)); err != nil {
		return err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := mode.command(ctx, slices.Concat([]string{
		"--variant=apt", "--format=tar", "--verbose", "--keyring=" + keyring,
		"--include=" + strings.Join(d.packages, ","),
		`--aptopt=Acquire::Retries "3"`, "--dpkgopt=force-unsafe-io",
		// As --dpkgopt, these would send every essential package through a slow filter.
		`--extract-hook=printf %s '` + baseNoDocs + `' >"$1/etc/dpkg/dpkg.cfg.d/no-docs"`,
	}, d.hooks(), mode.flags, []string{debian.Suite, "-", "deb " + debian.MirrorURL() + " " + debian.Suite + " main"}))
	progress("building Debian " + debian.Suite + " with mmdebstrap, " + mode.name)

	tree, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	log, err := cmd.StderrPipe()
	if err != nil {
		return err
	}
	// Pdeathsig fires when the starting thread ends, so keep it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return err
	}
	consumed := make(chan error, 1)
	go func() {
		err := consume(tree)
		_, _ = io.Copy(io.Discard, tree) // lets mmdebstrap finish and remove its tree
		consumed <- err
	}()
	tail := followBaseLog(log, progress)
	consumeErr := <-consumed
	if err := cmd.Wait(); ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		return fmt.Errorf("mmdebstrap: %w\n%s", err, tail)
	}
	return consumeErr
}

// pipHook lends the image this host's roots, which a private index may need.
const pipHook = `cat "${PIP_CERT:-/dev/null}" "$1/etc/ssl/certs/ca-certificates.crt" >"$1/tmp/roots" && ` +
	`chroot "$1" pip install --cert=/tmp/roots --break-system-packages --ignore-installed --no-cache-dir --only-binary=:all: %s >&2 && ` +
	`rm "$1/tmp/roots"`

func (d debianImage) hooks() (flags []string) {
	if len(d.wheels) > 0 {
		flags = append(flags, "--customize-hook="+fmt.Sprintf(pipHook, strings.Join(d.wheels, " ")))
	}
	for _, command := range d.setup {
		flags = append(flags, `--customize-hook=chroot "$1" `+command)
	}
	return flags
}

// baseSteps turns lines of mmdebstrap's log into progress.
var baseSteps = map[string]string{
	"I: running apt-get update":     "reading the package index",
	"I: downloading packages":       "downloading the essential packages",
	"I: installing essential":       "installing the essential packages",
	"I: installing remaining":       "installing the other packages",
	"Installing collected packages": "installing Python's libraries",
	"Setting up python3-minimal":    "compiling Python's modules",
	"Setting up ca-certificates":    "adding CA certificates",
	"I: cleaning package lists and": "packing the image",
}

// followBaseLog reports progress until the log ends, and returns its last lines.
func followBaseLog(log io.Reader, progress func(string)) string {
	var tail []string
	for lines := bufio.NewReader(log); ; {
		line, err := lines.ReadString('\n')
		for prefix, step := range baseSteps {
			if strings.HasPrefix(line, prefix) {
				progress(step)
			}
		}
		tail = append(tail[max(0, len(tail)-20):], line)
		if err != nil {
			return strings.TrimSpace(strings.Join(tail, ""))
		}
	}
}

// A baseMode is a way to let mmdebstrap enter a tree and give its files owners.
type baseMode struct {
	name string
	// wrapper is the command that mmdebstrap runs under, if any.
	wrapper []string
	flags   []string
}

// baseUnderFakeroot suits a user who has no subordinate ids. A namespace with
// one id allows a real chroot, and fakeroot remembers the other owners.
func baseUnderFakeroot(scratch string) baseMode {
	const lib = "/usr/lib/x86_64-linux-gnu/libfakeroot"
	// fakeroot knows files by inode number and misses some deletions, so a new
	// file could inherit an old one's mode. A tmpfs does not reuse numbers.
	const onTmpfs = `mkdir -p "$TMPDIR" && mount -t tmpfs tmpfs "$TMPDIR" && exec "$@"`
	return baseMode{
		name: "under fakeroot",
		wrapper: []string{
			"unshare", "--map-root-user", "--mount",
			"env", "FAKEROOTDONTTRYCHOWN=1", "TMPDIR=" + filepath.Join(scratch, "tree"),
			"sh", "-c", onTmpfs, "sh", "fakeroot",
		},
		flags: []string{
			"--mode=root", "--skip=chroot/mount",
			`--extract-hook=cp -RL ` + lib + ` "$1` + lib + `"`,
			`--customize-hook=rm -r "$1` + lib + `"`,
		},
	}
}

// chooseBaseMode returns the quickest mode that works for this process.
// mmdebstrap's fakechroot mode is never tried, because it works only where the
// host has the image's C library.
func chooseBaseMode(ctx context.Context, scratch string, wantsProc bool) (baseMode, error) {
	works := func(command ...string) bool {
		cmd := exec.CommandContext(ctx, command[0], command[1:]...)
		cmd.Env = baseEnvironment()
		return cmd.Run() == nil
	}
	switch fakeroot := baseUnderFakeroot(scratch); {
	case os.Geteuid() == 0 && wantsProc && works("unshare", "--mount", "true"):
		return baseMode{name: "as root", wrapper: []string{"unshare", "--mount"}, flags: []string{"--mode=root", "--skip=chroot/mount/dev,chroot/mount/sys"}}, nil
	case os.Geteuid() == 0:
		// Kiln's own packages need no /proc or /sys. Without mounts, a plain container
		// will do, and a killed build leaves none behind.
		return baseMode{name: "as root", flags: []string{"--mode=root", "--skip=chroot/mount"}}, nil
	case works("mmdebstrap", "--unshare-helper", "true"):
		skip := "--skip=chroot/mount/sys"
		if !wantsProc {
			skip += ",chroot/mount/proc"
		}
		return baseMode{name: "in a user namespace", flags: []string{"--mode=unshare", skip}}, nil
	case works(slices.Concat(fakeroot.wrapper, []string{"/usr/sbin/chroot", "/", "true"})...):
		return fakeroot, nil
	case ctx.Err() != nil:
		return baseMode{}, ctx.Err()
	}
	return baseMode{}, errors.New("without root it takes a user namespace, which this user cannot make (`unshare --map-root-user true` shows why); " +
		"run this as root, for which a plain container will do, or allow them: `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0` on Ubuntu, " +
		"`sudo sysctl kernel.unprivileged_userns_clone=1 user.max_user_namespaces=1000` on Debian")
}

func (m baseMode) command(ctx context.Context, args []string) *exec.Cmd {
	// The umask would show in the modes of the image's files.
	shell := []string{"-c", `umask 022 && exec "$@"`, "sh"}
	cmd := exec.CommandContext(ctx, "/bin/sh", slices.Concat(shell, m.wrapper, []string{"mmdebstrap"}, args)...)
	cmd.Dir, cmd.Env = "/", baseEnvironment()
	// mmdebstrap cleans up on an interrupt to its whole group, as from a terminal.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGINT}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	cmd.WaitDelay = time.Minute
	return cmd
}

// baseEnvironment passes on only what it takes to reach the mirror and the index, since the
// packages' scripts see it too.
func baseEnvironment() []string {
	env := append(debian.ProxyEnvironment(), "PATH=/usr/sbin:/usr/bin:/sbin:/bin:"+os.Getenv("PATH"))
	for _, name := range []string{"TMPDIR", "PIP_INDEX_URL", "PIP_CERT"} {
		if value := os.Getenv(name); value != "" {
			env = append(env, name+"="+value)
		}
	}
	return env
}
