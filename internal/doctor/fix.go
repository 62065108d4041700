package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/kilnvm/kiln/internal/hostinfo"
)

// Fix installs what the needs take and the host lacks; the default is NeedRun.
// It runs apt-get as root or through sudo, which asks for a password only on a
// terminal. Where it cannot, it fails at once with the command to run.
//
// On a host with usable KVM, or for NeedFirecracker, it also downloads the pinned
// Firecracker release, unless the user has named their own.
func Fix(ctx context.Context, o Options, wanted ...Need) error {
	if len(wanted) == 0 {
		wanted = []Need{NeedRun}
	}
	packages, err := packagesFor(wanted...)
	if err != nil {
		return err
	}
	h := probeHost()
	runs, insists := slices.Contains(expand(wanted), NeedRun), slices.Contains(wanted, NeedFirecracker)
	if runs && !h.suitsFirecracker() {
		packages = append(packages, qemuPackage)
	}
	if err := install(ctx, o, h, packages); err != nil {
		return err
	}
	if insists {
		if err := ensureFirecracker(ctx, o); err != nil {
			return err
		}
	} else if runs && h.kvm == nil {
		// A host that cannot reach the release can still use the emulator.
		if err := ensureFirecracker(ctx, o); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			o.report("warning: %v", err)
		}
	}
	if runs && h.suitsFirecracker() {
		if fc, err := hostinfo.FindFirecracker(o.Firecracker); err != nil || !fc.Static {
			o.report("warning: there is no usable Firecracker, so %s", emulated)
			return install(ctx, o, h, []string{qemuPackage})
		}
	}
	return nil
}

// install installs those of the packages that are missing.
func install(ctx context.Context, o Options, h host, packages []string) error {
	absent := missing(packages)
	if len(absent) == 0 {
		return nil
	}
	if err := aptInstall(ctx, o, h, absent); ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		return fmt.Errorf("cannot install missing packages: %w\ninstall them with: %s", err, installLine(absent))
	}
	if absent = missing(absent); len(absent) > 0 {
		return fmt.Errorf("apt-get succeeded, yet the files of %s are not to be found; check PATH", strings.Join(absent, ", "))
	}
	return nil
}

func aptInstall(ctx context.Context, o Options, h host, packages []string) error {
	aptGet, err := exec.LookPath("apt-get")
	if err != nil {
		return errors.New("this host has no apt-get, so use its own names for these Debian packages")
	}
	prefix := []string{"/usr/bin/env", "DEBIAN_FRONTEND=noninteractive", aptGet, "-o", "DPkg::Lock::Timeout=300"}
	if !h.root {
		if err := authorizeSudo(ctx, o); err != nil {
			return err
		}
		prefix = append([]string{"sudo", "-n"}, prefix...)
	}
	apt := func(args ...string) error {
		cmd := exec.CommandContext(ctx, prefix[0], slices.Concat(prefix[1:], args)...)
		// Killing dpkg outright would leave its database half written.
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGINT) }
		cmd.WaitDelay = time.Minute
		out, err := cmd.CombinedOutput()
		if err != nil {
			lines := bytes.Split(bytes.TrimSpace(out), []byte("\n"))
			return fmt.Errorf("apt-get %s: %w\n%s", args[0], err, bytes.Join(lines[max(0, len(lines)-10):], []byte("\n")))
		}
		return nil
	}
	o.report("installing %s", strings.Join(packages, ", "))
	// One broken source fails the update, and need not stop the install.
	updateErr := apt("update")
	if err := apt(append([]string{"install", "-y", "--no-install-recommends"}, packages...)...); err != nil {
		return errors.Join(updateErr, err)
	}
	return nil
}

// onTerminal is a variable so that tests behave the same when run from one.
var onTerminal = func() bool { return term.IsTerminal(int(os.Stdin.Fd())) }

// authorizeSudo returns nil once sudo will run commands without asking.
func authorizeSudo(ctx context.Context, o Options) error {
	if _, err := exec.LookPath("sudo"); err != nil {
		return errors.New("this is not root, and there is no sudo")
	}
	if exec.CommandContext(ctx, "sudo", "-n", "true").Run() == nil {
		return nil
	}
	if !onTerminal() {
		return errors.New("this is not root, and sudo does not work without a password")
	}
	o.report("packages are missing, and installing them takes sudo")
	cmd := exec.CommandContext(ctx, "sudo", "-v")
	cmd.Stdin, cmd.Stderr = os.Stdin, os.Stderr
	if cmd.Run() != nil {
		return errors.New("sudo refused")
	}
	return nil
}
