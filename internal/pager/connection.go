package pager

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// A connection is a descriptor of /dev/fuse. It is over once its last mount has gone.
type connection int

func connect() (connection, error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, &os.PathError{Op: "open", Path: "/dev/fuse", Err: err}
	}
	return connection(fd), nil
}

func (c connection) close() { _ = unix.Close(int(c)) }

func (c connection) isOver() bool {
	polled := []unix.PollFd{{Fd: int32(c)}}
	_, err := unix.Poll(polled, 0)
	return err == nil && polled[0].Revents&unix.POLLERR != 0
}

// mount returns one more mount, which is attached nowhere. The kernel checks the file's mode, so a
// VMM cannot write to the pages that it shares.
func (c connection) mount() (*os.File, error) {
	context, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(context)
	for key, value := range map[string]string{
		"source": programName, "fd": strconv.Itoa(int(c)), "rootmode": strconv.FormatInt(unix.S_IFREG, 8), "user_id": "0", "group_id": "0",
		"max_read": strconv.Itoa(maxTransfer),
	} {
		err = errors.Join(err, unix.FsconfigSetString(context, key, value))
	}
	err = errors.Join(err, unix.FsconfigSetFlag(context, "allow_other"), unix.FsconfigSetFlag(context, "default_permissions"))
	if err := errors.Join(err, unix.FsconfigCreate(context)); err != nil {
		return nil, os.NewSyscallError("fsconfig", err)
	}
	mount, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsmount", err)
	}
	return os.NewFile(uintptr(mount), "mount"), nil
}

// probe mounts one connection twice, which takes root, FUSE and Linux 5.15.
func probe() error {
	conn, err := connect()
	if err != nil {
		return err
	}
	defer conn.close()
	first, err := conn.mount()
	if err != nil {
		return err
	}
	defer first.Close()
	second, err := conn.mount()
	if err != nil {
		return fmt.Errorf("the kernel is older than 5.15: %w", err)
	}
	return second.Close()
}
