// Command kiln-guest is PID 1 of every sandbox. The kernel starts it from the
// initramfs; it takes no arguments. In a build it also runs each step.
package main

import (
	"fmt"
	"os"

	"github.com/kilnvm/kiln/internal/guest"
	"github.com/kilnvm/kiln/internal/guest/builder"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

func main() {
	if os.Args[0] == protocol.StepProgram {
		os.Exit(builder.Main())
	}
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "kiln-guest runs only as PID 1 of a sandbox; to start one, use `kiln run`")
		os.Exit(2)
	}
	guest.Run()
}
