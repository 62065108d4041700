package pool

import (
	"cmp"
	"context"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/sandbox/teardown"
)

// A Guest is halted, on disks of its own that are flushed. VM.Assume lets it go on.
type Guest struct {
	VM    *microvm.VM
	Disks string

	teardown *teardown.Queue
}

// Discard ends a guest that is of no use.
func (g *Guest) Discard() { g.teardown.Add(g.VM, g.Disks) }

// restore starts spec.Snapshot on new disks.
func (c *Config) restore(ctx context.Context, spec microvm.Spec) (*Guest, error) {
	disks, flushed, err := c.Disks.Add(spec.Snapshot.Dir)
	if err != nil {
		return nil, err
	}
	guest := &Guest{Disks: disks, teardown: c.Teardown}
	spec.Shape, spec.Dir = spec.Snapshot.Shape, c.Disks.Dir(disks)
	guest.VM, err = c.Host.Start(ctx, spec)
	if err := cmp.Or(err, flushed()); err != nil {
		guest.Discard()
		return nil, err
	}
	return guest, nil
}
