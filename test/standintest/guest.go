package standintest

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem/filesystemconnect"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A VM is one guest. It flushes each write to its disk, and runs the scripts that shell describes.
type VM struct {
	host *Host
	dir  string // its slot's
	life context.Context
	end  context.CancelCauseFunc
	// entered is full during a call or a command; see enter.
	entered chan struct{}

	mu      sync.Mutex // guards the rest
	changed chan struct{}
	stopped bool // its CPUs
	ran     bool // its CPUs, at any time
	woken   bool // since it was started
	memory  memory
	pages   map[string][]byte   // the files of memory that were written since the start
	heads   map[string]diskHead // of the disks, by their files' names
	devices devices
	slot    *vmm.Slot       // of the node that last took charge of it
	silence context.Context // see Silence
	state   byte
}

type memory struct {
	Token, Hostname, BootID string
	Frozen                  bool
	Files                   table
	CPUs                    int
	Boot, Added             int64 // its memory
	// Mounts has the file of each volume, by its path.
	Mounts map[string]string
}

// Hostname is the id of the guest's sandbox, once it has been woken as one.
func (vm *VM) Hostname() string {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.memory.Hostname
}

// Working reports that the guest's workload has the use of its CPUs.
func (vm *VM) Working() bool {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return !vm.stopped && !vm.memory.Frozen
}

// HasRun reports that the guest's CPUs have run at all.
func (vm *VM) HasRun() bool {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.ran
}

// Memory is the size of the files in the guest's memory.
func (vm *VM) Memory() (bytes int64) {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	for _, e := range vm.memory.Files {
		bytes += e.Size
	}
	return bytes
}

// Kill ends the VM, as a signal to its VMM would.
func (vm *VM) Kill() { vm.exit("the VMM was killed") }

func (vm *VM) exit(reason string) {
	vm.host.mu.Lock()
	defer vm.host.mu.Unlock()
	if vm.host.vms[vm.dir] == vm {
		delete(vm.host.vms, vm.dir)
	}
	vm.end(errors.New(reason))
}

// enter takes the VM's lock once nothing in the VM waits for a block. Like a real VMM, it answers no
// call until then.
func (m *machine) enter(ctx context.Context) error {
	select {
	case m.vm.entered <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	case <-m.driver.life.Done():
		return context.Cause(m.driver.life)
	}
	m.vm.mu.Lock()
	if err := errors.Join(context.Cause(m.driver.life), context.Cause(m.vm.life)); err != nil {
		m.vm.leave()
		return err
	}
	return nil
}

func (vm *VM) leave() {
	vm.mu.Unlock()
	<-vm.entered
}

// closeDevices is for a VM that has ended.
func (vm *VM) closeDevices() {
	vm.entered <- struct{}{}
	defer func() { <-vm.entered }()
	_ = vm.devices.Close()
}

// agent answers the calls of the guest protocol that a life cycle and a command need.
type agent struct {
	guestv1connect.UnimplementedExecHandler
	*machine
}

// serve runs f under the VM's lock once its CPUs run, and for a workload once it is thawed.
func (a agent) serve(ctx context.Context, header http.Header, workload bool, f func() error) error {
	if err := errors.Join(a.awaitVoice(ctx), a.driver.delay(ctx)); err != nil {
		return err
	}
	vm := a.vm
	for {
		if err := a.enter(ctx); err != nil {
			return err
		}
		if !vm.stopped && (!workload || !vm.memory.Frozen) {
			break
		}
		changed := vm.changed
		vm.leave()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	defer vm.leave()
	if header.Get(protocol.TokenHeader) != vm.memory.Token {
		return connect.NewError(connect.CodeUnauthenticated, errors.New("wrong token"))
	}
	close(vm.changed)
	vm.changed = make(chan struct{})
	return f()
}

func (a agent) Wake(ctx context.Context, r *connect.Request[guestv1.WakeRequest]) (*connect.Response[guestv1.WakeResponse], error) {
	m, renamed := &a.vm.memory, false
	err := a.serve(ctx, r.Header(), false, func() error {
		renamed = !a.vm.woken || m.Hostname != r.Msg.Hostname
		a.vm.woken, m.Token, m.Hostname, m.BootID, m.Frozen = true, r.Msg.Token, r.Msg.Hostname, r.Msg.BootId, false
		return nil
	})
	if woken := a.vm.host.Woken; renamed && woken != nil {
		woken(a.vm)
	}
	return connect.NewResponse(&guestv1.WakeResponse{TakesMemory: true}), err
}

func (a agent) Quiesce(ctx context.Context, r *connect.Request[guestv1.QuiesceRequest]) (*connect.Response[guestv1.QuiesceResponse], error) {
	return connect.NewResponse(&guestv1.QuiesceResponse{}), a.serve(ctx, r.Header(), false, func() error {
		a.vm.memory.Frozen = !r.Msg.VolumesOnly
		return nil
	})
}

// FreezeDisk finds nothing free, since each deletion discards its blocks.
func (a agent) FreezeDisk(ctx context.Context, r *connect.Request[guestv1.FreezeDiskRequest]) (*connect.Response[guestv1.FreezeDiskResponse], error) {
	return connect.NewResponse(&guestv1.FreezeDiskResponse{}), a.serve(ctx, r.Header(), false, func() error {
		a.vm.memory.Frozen = true
		return nil
	})
}

// PrepareSleep takes any other call for work, since no connection outlasts this VMM.
func (a agent) PrepareSleep(ctx context.Context, r *connect.Request[guestv1.SleepRequest]) (*connect.Response[guestv1.SleepResponse], error) {
	if a.vm.host.Sleepless.Load() {
		return nil, connect.NewError(connect.CodeUnimplemented, errors.New("no such call"))
	}
	response := &guestv1.SleepResponse{}
	return connect.NewResponse(response), a.serve(ctx, r.Header(), false, func() error {
		response.Busy = a.calls.Load() > 1
		return nil
	})
}

// Clock is the host's own.
func (a agent) Clock(ctx context.Context, r *connect.Request[guestv1.ClockRequest]) (*connect.Response[guestv1.ClockResponse], error) {
	return connect.NewResponse(&guestv1.ClockResponse{UnixNanos: time.Now().UnixNano()}), a.serve(ctx, r.Header(), false, func() error { return nil })
}

// Reclaim has no cache to drop.
func (a agent) Reclaim(ctx context.Context, r *connect.Request[guestv1.ReclaimRequest]) (*connect.Response[guestv1.ReclaimResponse], error) {
	return connect.NewResponse(&guestv1.ReclaimResponse{}), a.serve(ctx, r.Header(), false, func() error { return nil })
}

func (a agent) Start(ctx context.Context, r *connect.Request[guestv1.StartRequest], stream *connect.ServerStream[guestv1.Event]) error {
	argv := r.Msg.GetCommand().GetArgv()
	if len(argv) != 3 || argv[1] != "-c" {
		return connect.NewError(connect.CodeNotFound, errors.New("the only program is /bin/sh -c"))
	}
	var output []byte
	exit := &guestv1.Exit{}
	err := a.serve(ctx, r.Header(), true, func() (err error) {
		if ran := a.vm.host.Ran; ran != nil {
			_ = a.vm.wait(func() error { ran(a.vm); return nil })
		}
		if output, err = a.shell(argv[2]); err != nil {
			output, exit.Code = fmt.Appendln(output, err), 1
		}
		return nil
	})
	if !a.Alive() {
		panic(http.ErrAbortHandler) // a dead guest sends no error
	}
	if err != nil {
		return err
	}
	return errors.Join(
		stream.Send(&guestv1.Event{Event: &guestv1.Event_Process{Process: &guestv1.Process{Id: r.Msg.Id, Argv: argv}}}),
		stream.Send(&guestv1.Event{Event: &guestv1.Event_Output{Output: &guestv1.Output{Stream: guestv1.Stream_STREAM_STDOUT, Data: output}}}),
		stream.Send(&guestv1.Event{Event: &guestv1.Event_Exit{Exit: exit}}),
	)
}

// noFiles answers a boot that looks for systemd.
type noFiles struct {
	filesystemconnect.UnimplementedFilesystemHandler
}

func (noFiles) Stat(context.Context, *connect.Request[filesystem.StatRequest]) (*connect.Response[filesystem.StatResponse], error) {
	return nil, connect.NewError(connect.CodeNotFound, os.ErrNotExist)
}
