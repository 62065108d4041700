package templates

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"strings"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/secret"
)

// machine is the template.Machine of one build.
type machine struct {
	*build
	vm       *microvm.VM
	snapshot string
}

func (m *machine) Boot(ctx context.Context) (err error) {
	t, c := m.template, m.catalog
	identity := microvm.Identity{Env: secret.WithPlaceholders(t.Env, t.Secrets), User: t.User, Workdir: t.Workdir}.Renamed("template")
	// The start command reads its roots and its variables once, so both come first.
	if identity.CA, err = c.Secrets.Prepare(ctx, t.Tenant, t.Secrets); err != nil {
		return err
	}
	guest := guestOf(t)
	guest.Interceptor = c.Secrets.Interceptor(t.Tenant, t.Secrets, func() []api.HeaderRule { return nil })
	m.vm, err = c.Host.Start(ctx, microvm.Spec{
		Shape: vmm.Shape{CPUs: t.CPUs, Memory: t.MemoryBytes}, Dir: m.dir, Timeout: m.StartTimeout, Tenant: t.Tenant, Build: true,
		Identity: identity, Prepare: func(slot *vmm.Slot) error { return m.Egress.Attach(slot, guest) },
	})
	return err
}

func (m *machine) Run(ctx context.Context, argv []string, output io.Writer) (int, error) {
	exit, err := execute(ctx, m.vm, &guestv1.Command{Argv: argv}, output)
	return int(exit.GetCode()), err
}

// execute runs a command and copies its output. When ctx ends, the command goes on.
func execute(ctx context.Context, vm *microvm.VM, command *guestv1.Command, output io.Writer) (*guestv1.Exit, error) {
	bound, cancel := vm.Slot.Process.Bind(ctx)
	defer cancel()
	stream, err := vm.Exec.Start(bound, connect.NewRequest(&guestv1.StartRequest{Id: strings.ToLower(rand.Text()), Attach: true, Command: command}))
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

func (m *machine) Capture(ctx context.Context) error {
	id, err := m.catalog.Snapshots.Add()
	if err != nil {
		return err
	}
	m.snapshot = id
	usage := m.vm.Usage()
	release, err := m.catalog.Snapshots.Reserve(m.catalog.Snapshots.Path(id), usage.Capture+usage.Scratch)
	if err != nil {
		return err
	}
	defer release()
	seal, err := m.vm.Capture(ctx, m.catalog.Snapshots.Path(id), microvm.CaptureOptions{Template: true})
	if err != nil {
		return err
	}
	s, err := seal()
	if err != nil {
		return err
	}
	t := m.template
	return m.catalog.Host.RecordWorkingSet(ctx, s, microvm.Identity{Env: t.Env, User: t.User, Workdir: t.Workdir}, m.dir)
}

func (m *machine) stop() error {
	if m.vm == nil {
		return nil
	}
	return m.vm.Stop()
}
