package builder

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/command"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// The statuses of a step that did not run, as Docker has them.
const (
	statusFailed        = 125
	statusNotExecutable = 126
	statusNotFound      = 127
)

// Main is protocol.StepProgram. It returns the exit status.
func Main() int {
	var step protocol.Step
	var status int
	err := json.NewDecoder(os.Stdin).Decode(&step)
	if err == nil {
		status, err = run(&step)
	}
	if err != nil {
		status = statusFailed
		if e, ok := errors.AsType[*command.StartError](err); ok && e.Reason == command.NotFound {
			status = statusNotFound
		} else if ok && e.Reason == command.NotExecutable {
			status = statusNotExecutable
		}
		fmt.Fprintf(os.Stderr, "kiln: %v\n", err)
	}
	if hint := diskHint(); status != 0 && hint != "" {
		fmt.Fprintln(os.Stderr, hint)
	}
	return status
}

// workDir is the overlay's, among the named folders.
const workDir = ".work"

func run(step *protocol.Step) (status int, err error) {
	if err := mountRoot(step); err != nil {
		return 0, err
	}
	defer unix.Unmount(rootDir, unix.MNT_DETACH) //nolint:errcheck // the next step's mount would say so

	// The command's mounts and root are those of one thread, which ends with it. All
	// others keep seeing the overlay bare, whatever the command has mounted.
	var c container
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if err = c.enter(step); err == nil {
			status, err = execute(step)
		}
	}()
	<-done
	if err != nil || status != 0 {
		return status, err
	}
	c.removeStubs()
	for _, m := range step.Mounts {
		if m.Discard {
			_ = os.RemoveAll(folder(m.Folder)) // it only takes room
		}
	}
	return 0, completeUpper(folder(step.Changes))
}

func mountRoot(step *protocol.Step) error {
	if err := mountDisks(); err != nil {
		return err
	}
	// Short names leave room for many layers in the one page of options.
	if err := os.Chdir(foldersDir); err != nil {
		return err
	}
	lower := append([]string{imageDir}, step.Layers...)
	slices.Reverse(lower)
	// The upper folder lends / its owner and mode.
	var top unix.Stat_t
	err := errors.Join(unix.Stat(lower[0], &top), os.RemoveAll(workDir), os.Mkdir(workDir, 0o700), os.MkdirAll(rootDir, 0o700),
		os.Mkdir(step.Changes, 0o700), unix.Chown(step.Changes, int(top.Uid), int(top.Gid)), unix.Chmod(step.Changes, top.Mode&0o7777))
	if err != nil {
		return err
	}
	// The options are a sandbox's. Nothing here outlives the guest, so nothing is synced.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=on,index=on,metacopy=off,volatile", strings.Join(lower, ":"), step.Changes, workDir)
	return os.NewSyscallError("mount the step's root", unix.Mount("overlay", rootDir, "overlay", unix.MS_NOATIME, options))
}

// execute returns once the command and all that it started have ended.
func execute(step *protocol.Step) (status int, err error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	accounts := account.Open("/etc")
	accounts.SetDefaults(account.Defaults{User: step.User, Workdir: step.Workdir})
	pid, err := command.Foreground(accounts, command.Spec{Argv: step.Argv, Env: step.Env})
	if err != nil {
		return 0, err
	}
	for ended := false; ; {
		if ended {
			_ = unix.Kill(-1, unix.SIGKILL) // all of the guest but the agent and this process
		}
		var wait unix.WaitStatus
		switch child, err := unix.Wait4(-1, &wait, unix.WALL, nil); {
		case errors.Is(err, unix.ECHILD):
			return status, nil
		case child == pid && wait.Signaled():
			ended, status = true, 128+int(wait.Signal())
		case child == pid:
			ended, status = true, wait.ExitStatus()
		}
	}
}
