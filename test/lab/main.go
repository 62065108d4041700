// Command lab runs a command on an emulated host that has KVM, systemd as
// PID 1, cgroup v2 and XFS with reflink, so that Firecracker and its jailer
// can be tested on a machine that has none of them.
//
//	go run ./test/lab [flags] -- CMD [ARG...]
//
// Every run boots a fresh Debian 13 with no route out. CMD runs as root in the
// service lab.service, whose cgroup is delegated to it, with no standard input.
// Its working directory is /data, an empty XFS of 64 GiB, and TMPDIR is
// /data/tmp. The root file system is ext4. Nothing written in the lab, even to
// a --put path, reaches this machine.
//
// Run KVM guests on one lab processor, the default. With more, the emulator now
// and then runs a stale translation of code that KVM has just patched, and the
// lab's kernel oopses on an int3; a guest may also hang. Guests are best given
// one vCPU too: when they compete for the processor, those with two are many
// times slower.
//
// The exit code is CMD's, or 128 plus the signal that ended it, or 125 when
// the lab itself failed. (`go run` prints a non-zero code and exits with 1.)
//
// The lab needs an x86-64 Linux machine with xfsprogs. The first run also
// needs mmdebstrap, debian-archive-keyring and Debian's mirror, to build an
// image that it keeps in Kiln's cache, QEMU included. Times measured in the lab
// mean something only as ratios.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// exitLabFailed is the code that env, timeout and docker use for a failure of
// their own, as opposed to one of the command that they run.
const exitLabFailed = 125

func init() {
	// A parent-death signal belongs to a thread: the one that asked for it, and
	// the one that started the child. Only the main thread is sure to last.
	runtime.LockOSThread()
}

func main() {
	if len(os.Args) == 3 && os.Args[1] == relayVerb {
		if err := relay(os.Args[2]); err != nil {
			os.Exit(1)
		}
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	endWithGoRun()
	code, err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "lab:", err)
		code = exitLabFailed
	}
	os.Exit(code)
}

// endWithGoRun makes up for `go run`, which passes no signal on: killing it
// would leave this program and QEMU running.
func endWithGoRun() {
	if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", os.Getppid())); string(name) == "go\n" {
		_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGTERM), 0, 0, 0)
	}
}

// run returns the command's exit code, or an error if the lab failed.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) (int, error) {
	j, err := parseJob(args, stderr)
	if err != nil {
		return 0, err
	}
	if runtime.GOARCH != "amd64" {
		return 0, errors.New("the lab needs an x86-64 machine")
	}
	if j.cpus > 1 {
		fmt.Fprintln(stderr, "lab: with more than one processor, KVM guests can hang or crash the lab; prefer --cpus 1")
	}
	image, err := ensureImage(ctx, stderr)
	if err != nil {
		return 0, err
	}
	m, err := boot(ctx, image, j)
	if err != nil {
		return 0, err
	}
	return m.watch(ctx, j, stdout, stderr)
}
