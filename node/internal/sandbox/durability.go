package sandbox

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// checkWait refuses a durability that the node cannot give.
func (m *Manager) checkWait(wait api.Durability) error {
	if wait == api.DurabilityStored && m.PrivateStore {
		return api.Errorf(api.CodeInvalidRequest, "nothing on this node can be stored, since its store is in its own data folder and would be lost with it; "+
			"wait for local, or start the node with --store s3://BUCKET/PREFIX, or --store file://DIR on a disk that outlives the host")
	}
	return nil
}

func (m *Manager) durability(s state.Snapshot) api.Durability {
	if m.PrivateStore {
		return api.DurabilityLocal
	}
	return s.Durability()
}

// nextUpload returns the oldest snapshot that is still to be uploaded, or nil.
func (m *Manager) nextUpload(record *state.Sandbox) *state.Snapshot {
	if m.PrivateStore {
		return nil
	}
	return firstMissing(record)
}
