// Package spawn starts processes at a cost that does not grow with the caller's open files.
//
// A fork copies the table of descriptors, under a lock that every open and close needs, and the
// exec then closes each copy. A full node has tens of thousands. So it forks from threads that have
// left that table for a small one of their own, and sends them the few files that a child needs.
package spawn

import (
	"os"
	"runtime"
	"sync"
)

// A Command is a program to run in a session of its own, with no environment.
type Command struct {
	Path string
	Args []string // without the program's name
	Dir  string
	// Files become its descriptors, from standard input on.
	Files []*os.File
	// It is born in the network namespace and the cgroup that are set. Moving it to a cgroup
	// afterwards would take a lock that holds up every fork on the host.
	Namespace, Cgroup *os.File
}

// Start returns the pid of a child, which the caller must wait for.
func Start(c Command) (pid int, err error) {
	idle := threads()
	t := <-idle
	defer func() { idle <- t }()
	if t == nil {
		if t, err = newThread(); err != nil {
			return 0, err
		}
	}
	if pid, err = t.start(c); err != nil {
		return 0, &os.PathError{Op: "start", Path: c.Path, Err: err}
	}
	return pid, nil
}

// threads has those that are idle, and nil for each that is yet to be made.
var threads = sync.OnceValue(func() chan *thread {
	idle := make(chan *thread, max(runtime.NumCPU()/8, 2))
	for range cap(idle) {
		idle <- nil
	}
	return idle
})
