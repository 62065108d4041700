package sysinit

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// surveyTime is how long the workload is watched.
const surveyTime = 20 * time.Millisecond

// A Survey says what the workload is waiting for.
type Survey struct {
	Began time.Time
	// Busy means that it runs, or has requests at a disk.
	Busy bool
	// Timer is when its next timer fires: zero if it has none, and Began if that is not known.
	Timer time.Time
	// Connected means that it has a connection which leads outside.
	Connected bool
}

// Survey watches the workload for a moment. The kernel does not say whose a timer is. But the agent's
// own change while it works, so a timer that stays is the workload's. If the workload has run, it may
// have set others.
func (s *System) Survey() (Survey, error) {
	survey := Survey{Began: time.Now()}
	ranBefore, cpuErr := s.Workload.CPU()
	before, timersErr := pendingTimers()
	if err := errors.Join(cpuErr, timersErr); err != nil {
		return survey, err
	}
	time.Sleep(surveyTime)
	hidden := waitsWithSocketTimeout()
	sockets, socketsErr := tcpSockets()
	after, timersErr := pendingTimers()
	ranAfter, cpuErr := s.Workload.CPU()

	ran := ranAfter - ranBefore
	survey.Busy = ran > time.Since(survey.Began)/4 || disksAreBusy()
	survey.Connected = slices.ContainsFunc(sockets, socket.leadsOutside)
	for id, at := range before {
		if _, stays := after[id]; stays && (survey.Timer.IsZero() || at.Before(survey.Timer)) {
			survey.Timer = at
		}
	}
	if ran > 0 || hidden {
		survey.Timer = survey.Began
	}
	return survey, errors.Join(socketsErr, timersErr, cpuErr)
}

func disksAreBusy() bool {
	const inFlight = 11 // the field's place
	stats, _ := os.ReadFile("/proc/diskstats")
	for line := range strings.Lines(string(stats)) {
		if fields := strings.Fields(line); len(fields) > inFlight && fields[inFlight] != "0" {
			return true
		}
	}
	return false
}

// socketTimeouts has the option that bounds each call, whose first argument may be a socket.
var socketTimeouts = map[int]int{
	unix.SYS_READ: unix.SO_RCVTIMEO, unix.SYS_READV: unix.SO_RCVTIMEO, unix.SYS_RECVFROM: unix.SO_RCVTIMEO, unix.SYS_RECVMSG: unix.SO_RCVTIMEO,
	unix.SYS_RECVMMSG: unix.SO_RCVTIMEO, unix.SYS_ACCEPT: unix.SO_RCVTIMEO, unix.SYS_ACCEPT4: unix.SO_RCVTIMEO,
	unix.SYS_WRITE: unix.SO_SNDTIMEO, unix.SYS_WRITEV: unix.SO_SNDTIMEO, unix.SYS_SENDTO: unix.SO_SNDTIMEO, unix.SYS_SENDMSG: unix.SO_SNDTIMEO,
	unix.SYS_SENDMMSG: unix.SO_SNDTIMEO, unix.SYS_SENDFILE: unix.SO_SNDTIMEO, unix.SYS_CONNECT: unix.SO_SNDTIMEO,
}

// waitsWithSocketTimeout finds the timers that the kernel does not list.
func waitsWithSocketTimeout() bool {
	threads, _ := filepath.Glob("/proc/[0-9]*/task/*")
	return slices.ContainsFunc(threads, func(thread string) bool {
		call, _ := os.ReadFile(thread + "/syscall")
		fields := strings.Fields(string(call))
		if len(fields) < 2 {
			return false
		}
		number, _ := strconv.Atoi(fields[0])
		fd, _ := strconv.ParseInt(fields[1], 0, 32)
		pid, _ := strconv.Atoi(strings.Split(thread, "/")[2])
		option, bounded := socketTimeouts[number]
		// A thread of the kernel's shows only zeros.
		return bounded && fields[len(fields)-1] != "0x0" && hasTimeout(pid, int(fd), option)
	})
}

func hasTimeout(pid, fd, option int) bool {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	defer unix.Close(process)
	// To close a copy of any other file could flush it, and wait.
	if target, _ := os.Readlink("/proc/" + strconv.Itoa(pid) + "/fd/" + strconv.Itoa(fd)); !strings.HasPrefix(target, "socket:") {
		return false
	}
	socket, err := unix.PidfdGetfd(process, fd, 0)
	if err != nil {
		return false
	}
	defer unix.Close(socket)
	timeout, err := unix.GetsockoptTimeval(socket, unix.SOL_SOCKET, option)
	return err == nil && timeout.Nano() > 0
}
