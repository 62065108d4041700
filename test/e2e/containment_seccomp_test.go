package e2e

import (
	"encoding/binary"
	"errors"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// mayCall reports whether a thread's latest seccomp filter allows a system call. That it has
// a filter proves nothing: a Firecracker built for glibc has one that allows all.
func mayCall(t testing.TB, thread int, call uint32) bool {
	filter, err := filterOf(thread)
	if errors.Is(err, unix.EINVAL) {
		return true // it has none
	}
	check(t, err)
	program, _ := bpf.Disassemble(filter)
	// The machine reads the kernel's struct seccomp_data as it would a packet, big end first.
	data := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, call), unix.AUDIT_ARCH_X86_64)
	verdict := must(must(bpf.NewVM(program))(t).Run(append(data, make([]byte, 56)...)))(t)
	action := uint32(verdict) & unix.SECCOMP_RET_ACTION_FULL
	return action == unix.SECCOMP_RET_ALLOW || action == unix.SECCOMP_RET_LOG
}

// filterOf stops the thread for a moment.
func filterOf(thread int) ([]bpf.RawInstruction, error) {
	runtime.LockOSThread() // a tracer is a thread
	defer runtime.UnlockOSThread()
	if err := unix.PtraceSeize(thread); err != nil {
		return nil, err
	}
	defer unix.PtraceDetach(thread) //nolint:errcheck // the thread has ended
	if err := unix.PtraceInterrupt(thread); err != nil {
		return nil, err
	}
	if _, err := unix.Wait4(thread, nil, unix.WALL, nil); err != nil {
		return nil, err
	}
	filter := make([]bpf.RawInstruction, unix.BPF_MAXINSNS)
	count, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SECCOMP_GET_FILTER, uintptr(thread), 0, uintptr(unsafe.Pointer(&filter[0])), 0, 0)
	if errno != 0 {
		return nil, errno
	}
	return filter[:count], nil
}
