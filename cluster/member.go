package cluster

import (
	"time"

	"github.com/kilnvm/kiln/api"
)

// Liveness is what gossip believes of a member. It is a hint: a member that is Dead
// here may be running behind a partition.
type Liveness string

// The values of Liveness.
const (
	Alive Liveness = "alive"
	Left  Liveness = "left" // it said that it was stopping
	Dead  Liveness = "dead" // it stopped answering
)

// State is what a member says of itself. Only a Ready one is given work; a later
// release may have more states.
type State string

// The values of State.
const (
	Starting State = "starting"
	Ready    State = "ready"
	Cordoned State = "cordoned"
	Draining State = "draining"
	Stopping State = "stopping"
)

// Status is the part of a node's description that changes.
type Status struct {
	State State
	// Platform, unless zero, replaces Config.Platform.
	Platform   api.Platform
	Restorable api.Restorable
	Capacity   api.Capacity
	Sandboxes  int
	// Formats, unless zero, replaces Config.Formats.
	Formats int
	// Warm names what the node can start at once, the most valuable first. A few
	// hundred fit in the digest, and the rest are left out.
	Warm []string
}

// A Member is a node as this one last heard of it. Its map and slice are shared, and
// must not be changed.
type Member struct {
	ID          string
	Address     string // for gossip
	PeerAddress string // for calls
	Liveness    Liveness
	Since       time.Time // when this node learned of that liveness

	Version string
	// Formats is the member's Config.Formats, or zero if it tells none.
	Formats int
	Labels  map[string]string
	// Platform has its long fields shortened, so compare it by Fits.
	Platform api.Platform
	// Secrets holds a fingerprint of each secret that it accepts. It uses the first.
	Secrets []string

	State     State
	Capacity  api.Capacity
	Sandboxes int
	// Measured is when the figures were taken, by the member's clock, but never later
	// than they arrived.
	Measured time.Time

	warm       digest
	restorable restorable
}

// Warm reports whether the member listed key in Status.Warm. Of other keys it says so
// too, at worst one time in ten.
func (m Member) Warm(key string) bool { return m.warm.has(key) }
