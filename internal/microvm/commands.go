package microvm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/retry"
)

// Run runs a command and copies its output. When ctx ends, the command goes on.
func (vm *VM) Run(ctx context.Context, command *guestv1.Command, output io.Writer) (*guestv1.Exit, error) {
	return vm.RunAs(ctx, "", command, output)
}

// RunAs is Run for a process of a given id. An empty one means any.
func (vm *VM) RunAs(ctx context.Context, id string, command *guestv1.Command, output io.Writer) (*guestv1.Exit, error) {
	bound, cancel := vm.Slot.Process.Bind(ctx)
	defer cancel()
	stream, err := vm.Exec.Start(bound, connect.NewRequest(&guestv1.StartRequest{Id: cmp.Or(id, strings.ToLower(rand.Text())), Attach: true, Command: command}))
	if err == nil {
		defer stream.Close()
		for stream.Receive() {
			if exit := stream.Msg().GetExit(); exit != nil {
				return exit, nil
			}
			if _, err := output.Write(stream.Msg().GetOutput().GetData()); err != nil {
				return nil, err
			}
		}
		err = stream.Err()
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if refusal, ok := errors.AsType[*connect.Error](err); ok && connect.IsWireError(err) {
		return nil, errors.New(refusal.Message())
	}
	return nil, vm.Slot.Process.Explain(errors.Join(errors.New("the guest stopped reporting"), err))
}

// MakeFolder makes one, of the default user's, unless the path is taken.
func (vm *VM) MakeFolder(ctx context.Context, path string) error {
	if found, err := vm.has(ctx, path); found || err != nil {
		return err
	}
	_, err := vm.Filesystem.MakeDir(ctx, connect.NewRequest(&filesystem.MakeDirRequest{Path: path}))
	return err
}

func (vm *VM) has(ctx context.Context, path string) (bool, error) {
	request := connect.NewRequest(&filesystem.StatRequest{Path: path})
	(&http.Request{Header: request.Header()}).SetBasicAuth("0", "") // the default user may not exist
	_, err := vm.Filesystem.Stat(ctx, request)
	if connect.CodeOf(err) == connect.CodeNotFound {
		return false, nil
	}
	return err == nil, err
}

// AwaitServices returns once systemd has started all that is enabled, and writes the units
// that have failed to report. It returns false at once if the guest runs no systemd.
func (vm *VM) AwaitServices(ctx context.Context, report io.Writer) (runs bool, err error) {
	if runs, err = vm.has(ctx, protocol.SystemdRuns); !runs {
		return false, err
	}
	for listens := false; !listens; {
		if listens, err = vm.has(ctx, "/run/systemd/private"); err == nil && !listens {
			err = retry.Sleep(ctx, 50*time.Millisecond)
		}
		if err != nil {
			return true, err
		}
	}
	systemctl := func(output io.Writer, args ...string) (*guestv1.Exit, error) {
		// The image's PATH may lead to a stand-in, or to nothing.
		return vm.Run(ctx, &guestv1.Command{Argv: append([]string{"/bin/systemctl"}, args...), User: "0"}, output)
	}
	exit, err := systemctl(io.Discard, "is-system-running", "--wait")
	if exit.GetCode() != 0 {
		_, err = systemctl(report, "list-units", "--state=failed", "--plain", "--no-legend")
	}
	return true, err
}
