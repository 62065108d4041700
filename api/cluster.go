package api

import "time"

// NodeHeader addresses a request to one node of a fleet, by its id. That node answers
// for itself alone: it places no create elsewhere, and lists only what it has.
const NodeHeader = "Kiln-Node"

// ThisNode stands for the id of the node that a request is sent to.
const ThisNode = "this"

// Placement says where a new sandbox may go. Without one, a fleet chooses among all
// its nodes.
type Placement struct {
	Node   string            `json:"node,omitempty" maxLength:"64" doc:"Only this node will do: its id, or the word this."`
	Labels map[string]string `json:"labels,omitempty" maxProperties:"64" doc:"The node must have all of these."`
}

// NodeState says whether a node takes new sandboxes.
type NodeState string

// The states of a node.
const (
	NodeStarting NodeState = "starting"
	NodeReady    NodeState = "ready"
	NodeCordoned NodeState = "cordoned" // it serves the sandboxes that it has, and takes no more
	NodeDraining NodeState = "draining" // it is cordoned, and moving its sandboxes off
	NodeStopping NodeState = "stopping"
	NodeDown     NodeState = "down" // it has stopped, or cannot be reached
)

// Cluster is a fleet as one of its nodes sees it. A node outside a fleet lists itself.
type Cluster struct {
	Self  string        `json:"self" doc:"The node that answered."`
	Nodes []ClusterNode `json:"nodes" doc:"In the order of their ids."`
}

// ClusterNode is what a node last told its fleet. /v1/node has its exact figures.
type ClusterNode struct {
	ID         string            `json:"id"`
	State      NodeState         `json:"state" doc:"starting, ready, cordoned, draining, stopping or down."`
	DownSince  time.Time         `json:"down_since,omitzero"`
	Address    string            `json:"address,omitempty" doc:"Where it gossips."`
	Version    string            `json:"version"`
	Platform   Platform          `json:"platform" doc:"In a fleet its long fields are shortened, and it has no features."`
	Labels     map[string]string `json:"labels,omitempty"`
	Secrets    []string          `json:"secrets,omitempty" doc:"A fingerprint of each of the fleet's secrets that it accepts. It uses the first."`
	Capacity   Capacity          `json:"capacity"`
	Sandboxes  int               `json:"sandboxes" doc:"How many are running."`
	AgeSeconds float64           `json:"age_seconds" doc:"How long ago the node measured its capacity and counted its sandboxes."`
}

// HasLabels reports whether labels include all that are wanted.
func HasLabels(labels, wanted map[string]string) bool {
	for name, value := range wanted {
		if has, ok := labels[name]; !ok || has != value {
			return false
		}
	}
	return true
}

// DrainEvent tells what a drain has done with one sandbox.
type DrainEvent struct {
	Sandbox string `json:"sandbox,omitempty"`
	Node    string `json:"node,omitempty" doc:"The node that has it now."`
	State   State  `json:"state,omitempty"`
	Error   *Error `json:"error,omitempty" doc:"Why the sandbox stays. With no sandbox, the drain has failed, and this is the last line."`
	Done    bool   `json:"done,omitempty" doc:"Set alone, on the last line of a drain that has succeeded."`
}

// RemoveNodeRequest takes a node that is down out of its fleet for good.
type RemoveNodeRequest struct {
	Node string `json:"node" maxLength:"64"`
}

// PrefetchRequest readies a template on nodes before their first create needs it.
type PrefetchRequest struct {
	Template string `json:"template,omitempty" doc:"NAME, NAME:TAG or a build id. The default is base."`
	// Size is the template's, but for the fields that are set.
	Size
	Placement Placement `json:"placement,omitzero" required:"false" doc:"The default is every node that is ready."`
}

// PrefetchResult has an entry for each node that was asked, in the order of their ids.
type PrefetchResult struct {
	Nodes []Prefetched `json:"nodes"`
}

// Prefetched is one node's answer to a PrefetchRequest.
type Prefetched struct {
	Node    string `json:"node"`
	BuildID string `json:"build_id,omitempty"`
	Error   *Error `json:"error,omitempty"`
}
