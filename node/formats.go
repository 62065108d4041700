package node

import (
	"errors"
	"fmt"
)

// formats numbers the set of stored formats that this Kiln reads. It rises with each release
// that adds one which the release before cannot read. Release 1 gossips none.
const formats = 2

var errHeld = errors.New("a newer format waits")

// promisedFormats is what the node will go on reading, even if its update is undone.
func (p *parts) promisedFormats() int {
	if p.appliance.Trial() != nil {
		return formats - 1
	}
	return formats
}

// holdNewFormats returns why this release's new formats must not be written yet, or nil.
// A member that is down counts, since it may come back.
func (p *parts) holdNewFormats() error {
	if p.promisedFormats() < formats {
		return fmt.Errorf("%w until this host's update has passed its trial", errHeld)
	}
	if p.cluster == nil {
		return nil
	}
	for _, m := range p.cluster.Members() {
		if m.Formats < formats && m.ID != p.db.NodeID {
			return fmt.Errorf("%w until node %s is upgraded, or taken out by `kiln cluster remove`", errHeld, m.ID)
		}
	}
	return nil
}
