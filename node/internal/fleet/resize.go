package fleet

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
)

// Update serves one that ToSandbox has brought to this node. A sandbox that is to grow past this
// node's room moves to another, as it would in a drain.
func (f *Fleet) Update(ctx context.Context, tenant, id string, request api.UpdateRequest) (api.Sandbox, error) {
	view, refusal := f.Sandboxes.Update(ctx, tenant, id, request)
	if code := api.CodeOf(refusal); code != api.CodeNoCapacity && code != api.CodeMemoryPressure && code != api.CodeDiskPressure {
		return view, refusal
	}
	s, err := f.Directory.Get(ctx, tenant, id)
	if err != nil {
		return view, err
	}
	resume := api.ResumeRequest{Size: request.Size, Boot: request.Boot}
	want := wantLike(s, request.Boot)
	want.Size, want.Not = request.Over(s.Size), []string{f.self}
	// The guest is not stopped for a move that is bound to fail.
	if f.members(func(m cluster.Member) bool { return m.ID != f.self && isReady(m) && hasRoom(m, want) }) == nil {
		return view, refusal
	}
	request.Size, request.Boot = api.Size{}, false
	if _, err := f.Sandboxes.Update(ctx, tenant, id, request); err != nil {
		return view, err
	}
	moved := f.MoveOne(ctx, tenant, id, func(ctx context.Context, _ api.Sandbox) (string, error) {
		view, err = f.placeResume(ctx, resumption{sandboxRef: sandboxRef{tenant, id}, Request: resume}, want, nil)
		return view.Node, err
	})
	if moved.To == "" && moved.Err == nil { // its tenant has just paused it, or deleted it
		return view, refusal
	} else if view.ID == "" && moved.Err == nil { // the other node's answer was lost
		return f.get(ctx, tenant, id)
	}
	return view, moved.Err
}

func hasRoom(m cluster.Member, want cluster.Want) bool {
	c := m.Capacity
	return api.HasLabels(m.Labels, want.Labels) && (want.Platform == nil || m.Fits(*want.Platform)) &&
		c.CPU.Admissible >= int64(want.Size.CPUs) && c.Memory.Admissible >= want.Size.MemoryBytes && c.Disk.Admissible >= want.Size.DiskBytes
}
