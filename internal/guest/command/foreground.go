package command

import (
	"slices"
	"strings"
	"syscall"

	"github.com/kilnvm/kiln/internal/guest/account"
)

// Foreground starts a command outside any table, on this process's own standard
// streams, in the namespaces and root of the calling thread. The caller waits for it.
// As in a container, only PATH and HOME are set unasked.
func Foreground(accounts *account.DB, spec Spec) (pid int, err error) {
	l, err := prepare(accounts, spec)
	if err != nil {
		return 0, err
	}
	l.env = slices.DeleteFunc(l.env, func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		_, given := spec.Env[name]
		return !given && name != "PATH" && name != "HOME"
	})
	for fd := range 3 {
		_ = syscall.Fchown(fd, int(l.user.UID), -1) // so that it can open /dev/stdout
	}
	pid, err = syscall.ForkExec(l.program, l.argv, &syscall.ProcAttr{
		Dir: l.dir, Env: l.env, Files: []uintptr{0, 1, 2},
		Sys: &syscall.SysProcAttr{Setsid: true, Credential: &syscall.Credential{Uid: l.user.UID, Gid: l.user.GID, Groups: l.user.Groups}},
	})
	if err != nil {
		return 0, l.explain(err)
	}
	return pid, nil
}
