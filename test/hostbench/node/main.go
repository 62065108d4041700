// Command node is a node whose Firecracker is the stand-in. It takes a config file, prints the
// address of its profiler once it serves, and stops at the end of its input.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http/httptest"
	_ "net/http/pprof"
	"os"
	"path/filepath"
	"runtime"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/cpu"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/seam"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/node"
)

func main() {
	config, err := node.LoadConfig(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	n, err := node.Start(seam.With(context.Background(), openHost), config, slog.New(slog.NewTextHandler(os.Stderr, nil)))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(httptest.NewServer(nil).URL)
	_, _ = io.Copy(io.Discard, os.Stdin)
	if err := n.Close(); err != nil {
		log.Fatal(err)
	}
}

// openHost is microvm.OpenHost without the need for KVM.
func openHost(config microvm.HostConfig) (*microvm.Host, error) {
	binary, err := hostinfo.FindFirecracker(config.Firecracker)
	if err != nil {
		return nil, err
	}
	h := microvm.NewHost(runtime.NumCPU())
	h.Traffic.Saturated = hostinfo.Saturated
	releases, err := firecracker.Open(filepath.Join(config.Dir, "vmm"), binary, cpu.Host{}, "")
	if err != nil {
		return nil, err
	}
	h.Driver = releases.Current
	h.Acceleration, h.Reflink = "emulator", clone.Probe(config.Dir) == nil
	h.Slots, err = vmm.OpenSlots(vmm.SlotsConfig{Dir: filepath.Join(config.Dir, "slots"), Namespaces: true, FirstUID: config.FirstUID})
	return h, err
}
