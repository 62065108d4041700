package rollout

import (
	"context"
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Stranded counts the snapshots whose memory some node can resume now, and none could
// after an update. Each would keep its disk.
type Stranded struct {
	Running     int `json:"running"` // sandboxes, which a reboot pauses
	Paused      int `json:"paused"`
	Checkpoints int `json:"checkpoints"`
	Templates   int `json:"templates"` // made from checkpoints; all others are baked again
}

// Total adds them up.
func (s Stranded) Total() int { return s.Running + s.Paused + s.Checkpoints + s.Templates }

func (s Stranded) String() string {
	text := fmt.Sprintf("Snapshots that would lose their last compatible node: %d", s.Total())
	if s.Total() > 0 {
		text += fmt.Sprintf(" (running sandboxes %d, paused %d, checkpoints %d, templates %d)", s.Running, s.Paused, s.Checkpoints, s.Templates)
	}
	return text
}

// abilities say what a node restores.
type abilities struct {
	own  api.Platform
	also api.Restorable
}

func (a abilities) restores(saved api.Platform) bool {
	return vmm.Platform(saved).Unrestorable(vmm.Platform(a.own), a.also) == ""
}

func (a abilities) kernels() []string {
	return slices.Concat(a.also.HostKernels, []string{a.own.HostKernel})
}

// under returns what a node restores if a release passes its trial there.
func (a abilities) under(release bootslot.Release, hasSentinel bool) abilities {
	next := a
	next.own.Format, next.own.HostKernel = release.SnapshotFormat, release.HostKernel
	// A release from before sentinels takes only sandboxes of its own format from other nodes.
	if next.also.Formats = nil; release.Sentinel {
		next.also.Formats = slices.Concat(a.also.Formats, []string{a.own.Format})
	}
	next.also.HostKernels = slices.DeleteFunc(a.kernels(), func(series string) bool {
		return !release.Restores(bootslot.Release{HostKernel: series, Sentinel: hasSentinel})
	})
	return next
}

// strands leaves the snapshot format aside, since a node keeps each Firecracker that it has had,
// though one of release 1 does not say so.
func (p *Plan) strands(saved api.Platform) bool {
	suits := func(a abilities) bool {
		a.own.Format = saved.Format
		return a.restores(saved)
	}
	return slices.ContainsFunc(p.Steps, func(s Step) bool { return suits(s.before) }) &&
		!slices.ContainsFunc(p.Steps, func(s Step) bool { return suits(s.after) })
}

func (u *Update) countStranded(ctx context.Context, p *Plan) (count Stranded, err error) {
	losesKernel := func(s Step) bool {
		return slices.ContainsFunc(s.before.kernels(), func(series string) bool {
			saved := s.before.own
			saved.HostKernel = series
			return p.strands(saved)
		})
	}
	if !slices.ContainsFunc(p.Steps, func(s Step) bool { return s.reboots() && losesKernel(s) }) {
		return count, nil
	}
	tenants, err := u.Client.ListTenants(ctx)
	if err != nil {
		return count, err
	}
	templates := map[string]bool{} // one that is published is in every tenant's list
	for _, tenant := range tenants {
		if err := p.countTenant(ctx, u.Client.AsTenant(tenant.Name), &count, templates); err != nil {
			return count, fmt.Errorf("count the snapshots of the tenant %s: %w", tenant.Name, err)
		}
	}
	count.Templates = len(templates)
	return count, nil
}

func (p *Plan) countTenant(ctx context.Context, c *api.Client, count *Stranded, templates map[string]bool) error {
	builds, err := c.ListBuilds(ctx, "")
	if err != nil {
		return err
	}
	for _, t := range builds {
		if t.FromCheckpoint && p.strands(t.Platform) {
			templates[t.BuildID] = true
		}
	}
	for options := (api.ListOptions{Limit: 1000}); ; {
		// A page has the stored sandboxes of nodes that are down, and their others are lost already.
		page, err := c.ListSandboxes(ctx, options)
		if err != nil {
			return err
		}
		for _, s := range p.Steps {
			if s.before.own != (api.Platform{}) && slices.Contains(page.Unanswered, s.Node) {
				return api.Errorf(api.CodeNodeUnreachable, "the node %s did not answer; try again", s.Node)
			}
		}
		for _, sandbox := range page.Sandboxes {
			if err := p.countSandbox(ctx, c, sandbox, slices.Contains(page.Unanswered, sandbox.Node), count); err != nil {
				return err
			}
		}
		if options.Page = page.NextPage; options.Page == "" {
			return nil
		}
	}
}

func (p *Plan) countSandbox(ctx context.Context, c *api.Client, sandbox api.Sandbox, nodeIsDown bool, count *Stranded) error {
	if !p.strands(sandbox.Platform) {
		return nil
	}
	if sandbox.State == api.StateRunning {
		count.Running++
	} else if sandbox.State == api.StatePaused && !sandbox.DiskOnly {
		count.Paused++
	}
	if nodeIsDown {
		return nil
	}
	checkpoints, err := c.ListCheckpoints(ctx, sandbox.ID)
	if api.CodeOf(err) == api.CodeSandboxNotFound {
		return nil
	}
	count.Checkpoints += len(slices.DeleteFunc(checkpoints, func(c api.Checkpoint) bool { return c.DiskOnly }))
	return err
}
