package platforms

import (
	"context"
	"fmt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A Sandbox is one that is outdated.
type Sandbox struct {
	api.Sandbox
	// NodeVMM is the version that its node has.
	NodeVMM string `json:"node_vmm"`
	// NeedsBoot says that the two differ in their snapshot format.
	NeedsBoot bool `json:"needs_boot"`
}

// Outdated lists the sandboxes, of all tenants, whose memory is with an earlier VMM than their nodes'.
func Outdated(ctx context.Context, c *api.Client) ([]Sandbox, error) {
	fleet, err := c.Cluster(ctx)
	if err != nil {
		return nil, err
	}
	platforms := map[string]api.Platform{}
	for _, n := range fleet.Nodes {
		if n.State != api.NodeDown {
			platforms[n.ID] = n.Platform
		}
	}
	tenants, err := c.ListTenants(ctx)
	if err != nil {
		return nil, err
	}
	outdated := []Sandbox{}
	for _, tenant := range tenants {
		for s, err := range c.AsTenant(tenant.Name).Sandboxes(ctx, api.ListOptions{}) {
			if err != nil {
				return nil, fmt.Errorf("list the sandboxes of the tenant %s: %w", tenant.Name, err)
			}
			// One whose node is down resumes on another, for which this one stands.
			node, up := platforms[s.Node]
			if !up {
				node = platforms[fleet.Self]
			}
			if !s.DiskOnly && vmm.Platform(s.Platform).Outdated(s.State, vmm.Platform(node)) {
				outdated = append(outdated, Sandbox{s, node.Version, s.Platform.Format != node.Format})
			}
		}
	}
	return outdated, nil
}

// Renew leaves the sandbox in the state that it was in.
func (s Sandbox) Renew(ctx context.Context, c *api.Client) (err error) {
	c = c.AsTenant(s.Tenant)
	if s.State == api.StateRunning {
		// The memory stays until the boot has succeeded.
		_, err = c.Pause(ctx, s.ID, api.PauseRequest{})
	}
	if err == nil {
		_, err = c.Resume(ctx, s.ID, api.ResumeRequest{Boot: s.NeedsBoot})
	}
	if err == nil && s.State == api.StatePaused {
		_, err = c.Pause(ctx, s.ID, api.PauseRequest{})
	}
	return err
}
