package api

import "time"

// Node describes a node and its room for more. Only an operator sees its warnings,
// what else it restores, its spares, hardware, capacity, queue and refusals, and the sandboxes of all tenants.
type Node struct {
	ID           string            `json:"id"`
	Version      string            `json:"version"`
	Platform     Platform          `json:"platform"`
	Restorable   Restorable        `json:"restorable,omitzero" required:"false"`
	Acceleration string            `json:"acceleration" doc:"kvm, nested-kvm on a host that is itself virtual or emulated, or emulator."`
	Spares       Spares            `json:"spares,omitzero" required:"false"`
	Warnings     []string          `json:"warnings,omitempty" doc:"What this host lacks, and what that costs."`
	Capacity     Capacity          `json:"capacity,omitzero" required:"false"`
	Sandboxes    map[State]int     `json:"sandboxes" doc:"How many are in each state."`
	Asleep       int               `json:"asleep,omitempty" doc:"How many of the running ones sleep."`
	Refused      map[Code]int      `json:"refused,omitempty" doc:"Requests refused for lack of room since the node started, by error code."`
	Waiting      int               `json:"waiting,omitempty" doc:"Requests that wait for room. In a fleet, one may wait on several nodes."`
	State        NodeState         `json:"state,omitempty" doc:"In a fleet: ready, cordoned or draining."`
	Labels       map[string]string `json:"labels,omitempty" doc:"In a fleet, what creates are placed by."`
	Hardware     Hardware          `json:"hardware,omitzero" required:"false" doc:"On Firecracker."`
	Ports        Ports             `json:"ports"`
	Tenant       string            `json:"tenant" doc:"The tenant that the request acted as."`
	Scope        Scope             `json:"scope" doc:"Of the request's key."`
	Principal    *Principal        `json:"principal,omitempty" doc:"Who the caller is, if its key is from a sign-on."`
}

// Ports says where a node serves its sandboxes' ports.
type Ports struct {
	Domain string `json:"domain" doc:"What follows PORT-ID in a port's address, with the node's own port unless that is the usual one."`
	Listen int    `json:"listen,omitempty" doc:"The TCP port that serves them, if not every address of the API does."`
}

// Spares counts the places for a VM that the node prepares ahead.
type Spares struct {
	Ready  int `json:"ready"`
	Target int `json:"target"`
}

// Capacity is counted in CPUs and bytes.
type Capacity struct {
	CPU    Resource `json:"cpu"`
	Memory Resource `json:"memory"`
	Disk   Resource `json:"disk"`
}

// Resource is one kind of capacity.
type Resource struct {
	Total      int64 `json:"total" doc:"What the host has, or the node is capped at."`
	Reserved   int64 `json:"reserved" doc:"Promised to running sandboxes."`
	Used       int64 `json:"used" doc:"Really in use, by anything on the host. For CPUs, the load average."`
	Admissible int64 `json:"admissible" doc:"What may still be promised; zero under pressure."`
}

// The types of Event.
const (
	EventCreated           = "sandbox.created"
	EventUpdated           = "sandbox.updated"
	EventResized           = "sandbox.resized"
	EventPaused            = "sandbox.paused"
	EventStored            = "sandbox.stored"
	EventResumed           = "sandbox.resumed"
	EventSlowed            = "sandbox.slowed"   // for lack of room
	EventHeld              = "sandbox.held"     // likewise
	EventReleased          = "sandbox.released" // from either
	EventRolledBack        = "sandbox.rolled_back"
	EventFailed            = "sandbox.failed"
	EventDeleted           = "sandbox.deleted"
	EventMoved             = "sandbox.moved"     // to or from another node
	EventRecovered         = "sandbox.recovered" // from a checkpoint, after the death of its node
	EventCheckpointCreated = "checkpoint.created"
	EventCheckpointStored  = "checkpoint.stored"
	EventCheckpointDeleted = "checkpoint.deleted"
	EventVolumeCreated     = "volume.created"
	EventVolumeSaved       = "volume.saved" // with all that a deleted sandbox wrote
	EventVolumeDeleted     = "volume.deleted"
	EventNodeUnreachable   = "node.unreachable" // its events are held up
	EventNodeReachable     = "node.reachable"   // its events go on where they stopped
)

// Event is one step in the life of a sandbox or a volume, and one line of /v1/events.
type Event struct {
	Cursor     string    `json:"cursor" doc:"Resumes the stream after this event. Empty in a history."`
	Time       time.Time `json:"time"`
	Type       string    `json:"type"`
	Sandbox    string    `json:"sandbox" doc:"Empty in an event about a node or a volume."`
	Volume     string    `json:"volume,omitempty"`
	Node       string    `json:"node,omitempty" doc:"In a fleet's events, where it happened."`
	State      State     `json:"state,omitempty" doc:"The sandbox's state afterwards; absent once it has gone."`
	Checkpoint string    `json:"checkpoint,omitempty"`
	Reason     string    `json:"reason,omitempty" doc:"Why, if nobody asked for it."`
	Error      *Error    `json:"error,omitempty" doc:"Set alone, on the last line of a stream that breaks."`
}
