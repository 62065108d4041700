// Package platforms looks at a fleet's differences in CPU and VMM, through any one node.
package platforms

import (
	"context"
	"errors"
	"fmt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cpu"
)

// CPUTemplate returns the template for the nodes with some labels. The warnings name the moves
// that even it does not allow.
func CPUTemplate(ctx context.Context, c *api.Client, labels map[string]string) (_ cpu.Template, warnings []string, err error) {
	nodes, err := describe(ctx, c, labels)
	if err != nil {
		return cpu.Template{}, nil, err
	}
	var common cpu.Features
	features := make([]cpu.Features, len(nodes))
	for i, n := range nodes {
		if n.Restorable.CPUFeatures == "" {
			return cpu.Template{}, nil, fmt.Errorf("the node %s tells no features of its CPU; it must run Firecracker and this release of Kiln, or be left out by --node-label", n.ID)
		}
		if first, vendor := cpu.Vendor(nodes[0].Restorable.CPU), cpu.Vendor(n.Restorable.CPU); vendor != first {
			return cpu.Template{}, nil, fmt.Errorf("the node %s has %s and %s has %s, and no snapshot moves between vendors; make a template for each, by --node-label", nodes[0].ID, first, n.ID, vendor)
		}
		if features[i], err = cpu.Parse(n.Restorable.CPUFeatures); err != nil {
			return cpu.Template{}, nil, fmt.Errorf("node %s: %w", n.ID, err)
		}
		if i == 0 {
			common = features[0]
		}
		common = common.Common(features[i])
	}
	for i, n := range nodes {
		if extra := features[i].Unhidable().Without(common); extra != "" {
			warnings = append(warnings, fmt.Sprintf("a snapshot that began on the node %s has %s, which no template hides; it moves only to nodes that have that too", n.ID, extra))
		}
	}
	return common.Template(), warnings, nil
}

// describe asks each node that has the labels.
func describe(ctx context.Context, c *api.Client, labels map[string]string) (nodes []*api.Node, err error) {
	fleet, err := c.Cluster(ctx)
	if err != nil {
		return nil, err
	}
	for _, member := range fleet.Nodes {
		if !api.HasLabels(member.Labels, labels) {
			continue
		}
		n, err := c.OnNode(member.ID).Node(ctx)
		if err != nil {
			return nil, fmt.Errorf("every node must answer, or be left out by --node-label; node %s: %w", member.ID, err)
		}
		nodes = append(nodes, n)
	}
	if nodes == nil {
		return nil, errors.New("no node has those labels; see `kiln cluster ls`")
	}
	return nodes, nil
}
