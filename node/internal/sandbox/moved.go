package sandbox

import (
	"fmt"

	"github.com/kilnvm/kiln/node/internal/owner"
)

func movedTo(node, format string, args ...any) error {
	return &owner.MovedError{Node: node, Detail: fmt.Sprintf(format, args...)}
}
