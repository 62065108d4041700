// Command kiln-guest is the agent of every sandbox. The kernel starts it from the initramfs,
// as PID 1. Under other names it also runs a build's steps, serves SFTP, tries a port, and
// stands in front of the runtimes of containers.
package main

import (
	"fmt"
	"os"
	"slices"

	"github.com/kilnvm/kiln/internal/guest"
	"github.com/kilnvm/kiln/internal/guest/builder"
	"github.com/kilnvm/kiln/internal/guest/containers"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/sysinit"
)

func main() {
	var err error
	switch name := os.Args[0]; {
	case name == protocol.StepProgram:
		os.Exit(builder.Main())
	case containers.IsRuntime(name):
		err = containers.Main()
	case slices.Equal(os.Args[1:], []string{protocol.SFTPArgument}):
		err = guest.ServeSFTP()
	case len(os.Args) == 3 && os.Args[1] == protocol.ListensArgument:
		err = guest.Listens(os.Args[2])
	case os.Getpid() == 1 || name == sysinit.ChildName:
		guest.Run()
	default:
		fmt.Fprintln(os.Stderr, "kiln-guest runs only as PID 1 of a sandbox; to start one, use `kiln run`")
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "kiln-guest:", err)
		os.Exit(1)
	}
}
