package admission

import "github.com/kilnvm/kiln/api"

// SetDiskFailure has the gate admit no VM, and show no room for one, because the disk has failed
// with cause. Nil opens it again. Captures are still tried, since they can only save something.
func (g *Gate) SetDiskFailure(cause error) {
	if cause == nil {
		g.diskFailure.Store(nil)
		return
	}
	g.diskFailure.Store(api.Errorf(api.CodeDiskPressure,
		"the node's disk has failed (%v), and the node starts nothing until it works again; use another node, or look at the host's kernel log and free space", cause))
}

// DiskFailure is the refusal that SetDiskFailure has caused, or nil.
func (g *Gate) DiskFailure() error {
	if refusal := g.diskFailure.Load(); refusal != nil {
		return refusal
	}
	return nil
}
