package owner

import "github.com/kilnvm/kiln/api"

// A MovedError means that another node is the owner, so the request should go there.
// To clients and to other nodes it is api.CodeSandboxElsewhere.
type MovedError struct {
	// Node is the owner's id. It is empty if this node does not know it.
	Node string
	// Detail is the cause and the remedy, for a client whose request cannot follow.
	Detail string
}

func (e *MovedError) Error() string { return e.Detail }

// Unwrap returns the error's form on the wire.
func (e *MovedError) Unwrap() error { return api.Errorf(api.CodeSandboxElsewhere, "%s", e.Detail) }
