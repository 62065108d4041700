package templates

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/kernel"
)

// stepMachine is the dockerfile.Machine of one build. It is never captured, and gets none
// of the template's secrets.
type stepMachine struct {
	build *build
	log   func(string)
	vm    *microvm.VM
	count func()
}

func (m *stepMachine) dir() string { return filepath.Join(m.build.dir, "steps") }

func (m *stepMachine) Boot(ctx context.Context, disk string) (err error) {
	b, c := m.build, m.build.catalog
	m.log(fmt.Sprintf("  booting a VM with %s of memory and %s of disk", size.Format(b.stepSize.MemoryBytes), size.Format(b.stepSize.DiskBytes)))
	if err := errors.Join(os.Mkdir(m.dir(), 0o700), os.Rename(disk, filepath.Join(m.dir(), vmm.BaseFile))); err != nil {
		return err
	}
	if _, err := b.BootFiles.writeWithDisk(ctx, m.dir(), b.stepSize.DiskBytes, kernel.Extras{}, m.log); err != nil {
		return err
	}
	guest := guestOf(b.template)
	m.count = b.countTime(b.stepSize)
	m.vm, err = c.Host.Start(ctx, microvm.Spec{
		Shape: vmm.Shape{CPUs: b.stepSize.CPUs, Memory: b.stepSize.MemoryBytes}, Dir: m.dir(), Timeout: b.StartTimeout, Tenant: b.template.Tenant, Build: true,
		Identity: microvm.Identity{}.Renamed("build"), Prepare: func(slot *vmm.Slot) error { return b.Egress.Attach(slot, guest) },
	})
	return err
}

func (m *stepMachine) Put(ctx context.Context, folder string, archive io.Reader) error {
	// The transport may go on reading a body after it has returned, which archive's owner
	// does not expect. It may do so with a pipe.
	r, w := io.Pipe()
	var copying sync.WaitGroup
	copying.Go(func() {
		_, err := io.Copy(w, archive)
		_ = w.CloseWithError(err)
	})
	defer copying.Wait()
	defer r.Close()
	return m.transfer(ctx, http.MethodPut, folder, r, io.Discard)
}

func (m *stepMachine) Get(ctx context.Context, folder string, archive io.Writer) error {
	return m.transfer(ctx, http.MethodGet, folder, nil, archive)
}

func (m *stepMachine) transfer(ctx context.Context, method, folder string, in io.Reader, out io.Writer) error {
	ctx, cancel := m.vm.Slot.Process.Bind(ctx)
	defer cancel()
	response, err := m.vm.Request(ctx, method, protocol.BuildRoute, url.Values{"name": {folder}}, in)
	if err != nil {
		return m.vm.Slot.Process.Explain(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 2<<10))
		return errors.New(strings.TrimSpace(string(reason)))
	}
	_, err = io.Copy(out, response.Body)
	return err
}

func (m *stepMachine) Exec(ctx context.Context, argv []string, input []byte, output io.Writer) (int, error) {
	exit, err := m.vm.Run(ctx, &guestv1.Command{Argv: argv, Input: input}, output)
	if exit.GetCode() != 0 && exit.GetOutOfMemory() {
		err = fmt.Errorf("exited with status %d, out of its %s of memory; raise --build-memory", exit.Code, size.Format(m.build.stepSize.MemoryBytes))
	}
	return int(exit.GetCode()), err
}

func (m *stepMachine) Stop() (err error) {
	if m.vm != nil {
		err, m.vm = m.vm.Stop(), nil
	}
	if m.count != nil {
		m.count()
		m.count = nil
	}
	return errors.Join(err, os.RemoveAll(m.dir()))
}
