package templates

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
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
	log      func(string)
	// count ends the VM's time in the tenant's usage.
	count func()
}

func (m *machine) Boot(ctx context.Context) (err error) {
	t, c := m.template, m.catalog
	identity := microvm.Identity{Env: secret.WithPlaceholders(t.Env, t.Secrets), User: t.User, Workdir: t.Workdir}.Renamed("template")
	// The start command reads its roots and its variables once, so both come first.
	if identity.CA, err = c.Secrets.Prepare(ctx, t.Tenant, t.Secrets); err != nil {
		return err
	}
	guest := guestOf(t)
	guest.Interceptor = c.Secrets.Interceptor(secret.Guest{Tenant: t.Tenant, Bindings: t.Secrets})
	m.count = m.countTime(t.Size)
	m.vm, err = c.Host.Start(ctx, microvm.Spec{
		Shape: m.shapeOf(t, m.fixed), Dir: m.dir, Timeout: m.StartTimeout, Tenant: t.Tenant, Build: true,
		Identity: identity, Prepare: func(slot *vmm.Slot) error { return m.Egress.Attach(slot, guest) },
	})
	if err != nil {
		return err
	}
	if t.Config != nil {
		// Docker makes these, and images count on it.
		for _, volume := range slices.Sorted(maps.Keys(t.Config.Volumes)) {
			if err := m.vm.MakeFolder(ctx, path.Join("/", volume)); err != nil {
				m.log(fmt.Sprintf("The volume %.200q was not made: %v", volume, err))
			}
		}
	}
	if t.Init {
		return m.awaitServices(ctx)
	}
	return nil
}

// awaitServices also learns whether the image has a systemd.
func (m *machine) awaitServices(ctx context.Context) (err error) {
	limit := cmp.Or(recipe(m.template).ReadyTimeout, template.DefaultReadyTimeout)
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	failed := &firstBytes{}
	m.template.Init, err = m.vm.AwaitServices(limited, failed)
	switch {
	case err != nil && ctx.Err() == nil && limited.Err() != nil:
		return fmt.Errorf("%w: systemd had not started all services within %v; raise --ready-timeout, or disable the one that hangs", template.ErrNotReady, limit)
	case err != nil:
		return err
	case m.template.Init:
		m.log("systemd has started the enabled services")
	case m.request.Init != api.InitAuto:
		return api.Errorf(api.CodeInvalidRequest, "the image has no systemd to start; install it, or leave out --init")
	}
	for line := range strings.Lines(string(*failed)) {
		m.log("  failed: " + strings.Join(strings.Fields(line), " "))
	}
	return nil
}

// firstBytes keeps the beginning of a guest's output.
type firstBytes []byte

func (b *firstBytes) Write(p []byte) (int, error) {
	*b = append(*b, p[:min(len(p), 4<<10-len(*b))]...)
	return len(p), nil
}

func (m *machine) Run(ctx context.Context, id string, argv []string, output io.Writer) (int, error) {
	exit, err := m.vm.RunAs(ctx, id, &guestv1.Command{Argv: argv}, output)
	return int(exit.GetCode()), err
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
	if m.count != nil {
		defer m.count()
	}
	if m.vm == nil {
		return nil
	}
	return m.vm.Stop()
}
