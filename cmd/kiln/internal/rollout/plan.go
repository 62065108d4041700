// Package rollout updates the appliances of a fleet, a few at a time, through any one
// node. Its progress is the releases that the hosts run, so it can be run again from
// wherever it stopped.
package rollout

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
)

// An Update is one run of `kiln cluster update`.
type Update struct {
	Client *api.Client
	Bundle string // a path
	// Only narrows the update to some nodes.
	Only api.Placement
	// AtOnce is how many hosts may be out at one time, after the canary.
	AtOnce int
	// Soak is how long the canary must stay well before any other host is touched.
	Soak time.Duration
	// NoDrain leaves sandboxes on their hosts, paused during the reboot.
	NoDrain bool
	// Force goes on even if snapshots would lose their last compatible node.
	Force bool
	// MarkDir remembers which nodes an update has cordoned, so that the next run lifts
	// those cordons and no others.
	MarkDir string
	// Say tells of progress. It is called from several goroutines.
	Say func(line string)
}

// An Action is what an update does with one node.
type Action string

// The actions.
const (
	DrainFirst Action = "drain and update"
	InPlace    Action = "update in place" // its sandboxes pause for the reboot
	Finish     Action = "finish"          // an earlier run has rebooted it
	UpToDate   Action = "up to date"
	NotChosen  Action = "skip: not chosen"
	NotManaged Action = "skip: not an appliance"
	Down       Action = "skip: down"
)

// A Step is one node's part in a Plan.
type Step struct {
	Node    string `json:"node"`
	Version string `json:"version"` // what it runs now
	Action  Action `json:"action"`
	Canary  bool   `json:"canary,omitempty"`

	// before and after are zero for a node that is down.
	before, after abilities
	cordoned      bool // by the operator
	sandboxes     int
}

func (s Step) reboots() bool { return s.Action == DrainFirst || s.Action == InPlace }

// A Plan is what an update would do now.
type Plan struct {
	Version string `json:"version"`
	// Steps has every node, and first those to be changed, in their order.
	Steps    []Step   `json:"steps"`
	Stranded Stranded `json:"stranded"`

	entry string // the node that the client reaches
}

// askTimeout ends a call to a node that has gone without a word.
const askTimeout = time.Minute

// Plan changes nothing.
func (u *Update) Plan(ctx context.Context) (*Plan, error) {
	bundle, err := os.Open(u.Bundle)
	if err != nil {
		return nil, err
	}
	defer bundle.Close()
	release, err := bootslot.Describe(bundle)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", u.Bundle, err)
	}
	fleet, err := u.Client.Cluster(ctx)
	if err != nil {
		return nil, err
	}
	p := &Plan{Version: release.Version, Steps: make([]Step, len(fleet.Nodes)), entry: fleet.Self}
	group, asking := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i, n := range fleet.Nodes {
		group.Go(func() (err error) {
			if p.Steps[i], err = u.planStep(asking, n, u.chosen(n, fleet.Self), release); err != nil {
				return fmt.Errorf("node %s: %w", n.ID, err)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(p.Steps, func(s Step) bool { return s.Action != NotChosen && s.Action != NotManaged }) {
		return nil, api.Errorf(api.CodeNotAppliance, "no appliance is among the chosen nodes; see `kiln cluster ls`, and update other hosts with their own tools")
	}
	for i, s := range p.Steps {
		if s.Action == InPlace && !u.NoDrain && len(p.drainTargets(s)) > 0 {
			p.Steps[i].Action = DrainFirst
		}
	}
	p.sort()
	p.Stranded, err = u.countStranded(ctx, p)
	return p, err
}

func (u *Update) chosen(n api.ClusterNode, self string) bool {
	return api.HasLabels(n.Labels, u.Only.Labels) && (u.Only.Node == "" || u.Only.Node == n.ID || u.Only.Node == api.ThisNode && n.ID == self)
}

func (u *Update) planStep(ctx context.Context, n api.ClusterNode, chosen bool, release bootslot.Release) (Step, error) {
	s, marked := Step{Node: n.ID, Version: n.Version, Action: NotChosen, sandboxes: n.Sandboxes}, u.marked(n.ID)
	if n.State == api.NodeDown {
		if marked {
			return s, fmt.Errorf("it has not come back from an earlier update; wait for it, look at its console, or give it up with `kiln cluster remove %s`", n.ID)
		}
		if chosen {
			s.Action = Down
		}
		return s, nil
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	c := u.Client.OnNode(n.ID)
	described, err := c.Node(ctx)
	if err != nil {
		return s, err
	}
	s.before = abilities{described.Platform, described.Restorable}
	s.after, s.cordoned = s.before, n.State != api.NodeReady && !marked
	if !chosen {
		return s, nil
	}
	host, err := c.Host(ctx)
	if api.CodeOf(err) == api.CodeNotAppliance {
		s.Action = NotManaged
		return s, nil
	}
	if err != nil {
		return s, err
	}
	switch s.Version = host.Running.Version; {
	case s.Version != release.Version:
		s.Action, s.after = InPlace, s.before.under(release, host.Running.Sentinel)
	case marked || host.NotReady != "":
		s.Action = Finish
	default:
		s.Action = UpToDate
	}
	return s, nil
}

// drainTargets are the nodes that can run a node's sandboxes, now and after the update. With
// none, a drain would only heap sandboxes on the hosts that are still to come.
func (p *Plan) drainTargets(of Step) (nodes []string) {
	for _, s := range p.Steps {
		if s.Node != of.Node && !s.cordoned && s.before.restores(of.before.own) && s.after.restores(of.before.own) {
			nodes = append(nodes, s.Node)
		}
	}
	return nodes
}

// sort makes the host with the fewest sandboxes the canary. The entry node goes last,
// since no other can be reached while it reboots.
func (p *Plan) sort() {
	rank := func(s Step) int {
		switch {
		case s.Action == Finish:
			return 0
		case s.reboots() && s.Node != p.entry:
			return 1
		case s.reboots():
			return 2
		}
		return 3
	}
	slices.SortStableFunc(p.Steps, func(a, b Step) int { return cmp.Or(rank(a)-rank(b), a.sandboxes-b.sandboxes) })
	if i := slices.IndexFunc(p.Steps, Step.reboots); i >= 0 {
		p.Steps[i].Canary = true
	}
}
