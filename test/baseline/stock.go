package baseline

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/sirupsen/logrus"

	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
)

// Stock is how firecracker-go-sdk is meant to be used: its Machine starts the jailer,
// in a namespace and on disks that are made on demand. The jails go into dir, whose
// path must be short enough for a socket's.
func Stock(s *snapshot.Snapshot, binary hostinfo.Firecracker, dir string) bench.Baseline {
	return bench.Baseline{Name: "stock", Prepare: func(context.Context) (func(context.Context) error, func(), error) {
		u := new(undo.Stack)
		return func(ctx context.Context) error { return runStock(ctx, u, s, binary, dir) }, u.Run, nil
	}}
}

func runStock(ctx context.Context, u *undo.Stack, s *snapshot.Snapshot, binary hostinfo.Firecracker, dir string) error {
	const uid, id = 1_800_000, "vm"
	ns, err := network.Bare(uid)
	if err != nil {
		return err
	}
	u.Push(ns.Close)
	jail := filepath.Join(dir, filepath.Base(binary.Path), id, "root")
	u.Push(func() { _ = os.RemoveAll(filepath.Dir(jail)) })
	if err := errors.Join(
		os.MkdirAll(jail, 0o700), addDisks(jail, s), vmm.Link(jail, s.Dir, vmm.MemoryFile, vmm.StateFile),
		os.Chown(filepath.Join(jail, vmm.DiskFile), uid, uid), os.Chown(filepath.Join(jail, firecracker.EmptyFile), uid, uid),
	); err != nil {
		return err
	}
	quiet := logrus.New()
	quiet.Out = io.Discard
	machine, err := sdk.NewMachine(ctx, sdk.Config{
		SocketPath: "/api.sock", NetNS: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.File().Fd()), ForwardSignals: []os.Signal{},
		DisableValidation: true, // which looks for the jail's files outside it
		JailerCfg: &sdk.JailerConfig{
			ID: id, UID: new(uid), GID: new(uid), NumaNode: new(0), CgroupVersion: "2", Stdout: io.Discard, Stderr: io.Discard,
			ExecFile: binary.Path, JailerBinary: binary.Jailer, ChrootBaseDir: dir, ChrootStrategy: sdk.NewNaiveChrootStrategy(""),
		},
	}, sdk.WithLogger(logrus.NewEntry(quiet)), sdk.WithSnapshot(vmm.MemoryFile, vmm.StateFile, func(c *sdk.SnapshotConfig) { c.ResumeVM = true }))
	if err != nil {
		return err
	}
	if err := machine.Start(ctx); err != nil {
		return fmt.Errorf("start the SDK's machine: %w", err)
	}
	u.Push(func() {
		if pid, err := machine.PID(); err == nil && syscall.Kill(pid, syscall.SIGKILL) == nil {
			_ = machine.Wait(context.WithoutCancel(ctx))
		}
	})
	return Connect(ns.DialAgent, s.Token).firstCommand(ctx)
}
