// Package sim runs whole nodes and fleets in one process, on a fake clock, a stand-in VMM,
// and a network and a store in memory. It drives them through the API alone.
// docs/testing.md says how to use it.
package sim

import (
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/internal/uptime"
	"github.com/kilnvm/kiln/node/internal/state"
)

var (
	// scratch is on tmpfs, and holds all files.
	scratch string
	// current is the one world that exists at a time.
	current atomic.Pointer[world]
)

func TestMain(m *testing.M) {
	// One thread makes a run nearly repeatable, and is quicker at so many short steps.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(-1)
	debug.SetMemoryLimit(256 << 20)
	if err := prepare(); err != nil {
		fmt.Fprintln(os.Stderr, "prepare the simulation:", err)
		os.Exit(1)
	}
	defer os.RemoveAll(scratch)

	boot := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC) // synctest's first instant
	uptime.Now = func() time.Duration { return time.Since(boot) }
	durable.Flush = func(f *os.File) error { return hostOf(f.Name()).disk.flush(f) }
	state.BeforeFlush = func(path string) error { return hostOf(path).beforeCommit() }
	crashpoint.Reach = func(p crashpoint.Point) { current.Load().reach(p) }
	m.Run()
}

func hostOf(path string) *host {
	for _, h := range current.Load().hosts {
		if path == h.disk.dir || strings.HasPrefix(path, h.disk.dir+"/") {
			return h
		}
	}
	panic(path + " is in no node's data folder")
}

// prepare makes what a template's build asks for, and no stand-in guest reads.
func prepare() (err error) {
	if scratch, err = os.MkdirTemp("/dev/shm", "kiln-sim-"); err != nil {
		return err
	}
	const banner = "Linux version 6.0-stand-in ("
	var kernel bytes.Buffer
	return errors.Join(
		binary.Write(&kernel, binary.LittleEndian, elf.Header64{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Machine: uint16(elf.EM_X86_64), Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1,
		}),
		binary.Write(&kernel, binary.LittleEndian, elf.Prog64{Type: uint32(elf.PT_LOAD), Off: 120, Vaddr: 1 << 63, Filesz: uint64(len(banner))}),
		os.WriteFile(filepath.Join(scratch, "kernel"), append(kernel.Bytes(), banner...), 0o644),
		os.WriteFile(filepath.Join(scratch, "kiln-guest"), nil, 0o755),
		os.WriteFile(filepath.Join(scratch, "mke2fs"), []byte("#!/bin/sh\n"), 0o755),
		os.Setenv("PATH", scratch+":"+os.Getenv("PATH")),
		startCompressors(),
	)
}

// startCompressors has the chunk store make its compressors outside synctest, where a
// channel may be used by one test only.
func startCompressors() error {
	keys, err := keyring.New(nil)
	if err != nil {
		return err
	}
	chunks, fetched := chunkstore.New(&storetest.Memory{}, keys), filepath.Join(scratch, "fetched")
	_, err = chunks.Upload(context.Background(), "any", "any", scratch)
	return errors.Join(err, os.Mkdir(fetched, 0o700), chunks.Download(context.Background(), "any", "any", fetched))
}

// stallLimit is real time, far beyond what any world needs.
const stallLimit = 2 * time.Minute

// watchClock ends the process if a world outlasts stallLimit. synctest's clock stands still
// while a goroutine waits for a mutex, so a mutex that is held across a wait stops it for good.
func watchClock(name string) (stop func() bool) {
	return time.AfterFunc(stallLimit, func() {
		stacks := make([]byte, 8<<20)
		fmt.Printf("%s has stopped its clock. Its history:\n%s\nThese wait for a mutex, or run:\n", name, current.Load().story())
		for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
			if title, _, _ := strings.Cut(stack, "\n"); strings.Contains(title, "synctest bubble") && !strings.Contains(title, "durable") {
				fmt.Print(stack, "\n\n")
			}
		}
		_ = os.RemoveAll(scratch)
		os.Exit(1)
	}).Stop
}
