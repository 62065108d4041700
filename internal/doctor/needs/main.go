// Command needs installs the packages for the needs that it is given, as
// `kiln doctor --fix --for` does. The Makefile runs it because it compiles in
// seconds, so a missing package is reported before Kiln itself is built.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/kilnvm/kiln/internal/doctor"
)

func main() {
	var needs []doctor.Need
	for _, name := range os.Args[1:] {
		needs = append(needs, doctor.Need(name))
	}
	options := doctor.Options{Progress: func(line string) { fmt.Fprintln(os.Stderr, line) }}
	if err := doctor.Fix(context.Background(), options, needs...); err != nil {
		fmt.Fprintln(os.Stderr, "kiln:", err)
		os.Exit(1)
	}
}
