package admission

import (
	"errors"
	"maps"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// Refusals counts the requests that a client was refused for lack of the node's room. The gate
// cannot, since it is asked again and again for one that waits. The zero value is ready.
type Refusals struct {
	mu     sync.Mutex
	byCode map[api.Code]int
}

// Note counts an answer, if it is such a refusal.
func (r *Refusals) Note(code api.Code) {
	if !isNodeFull(code) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byCode == nil {
		r.byCode = map[api.Code]int{}
	}
	r.byCode[code]++
}

// ByCode returns the counts.
func (r *Refusals) ByCode() map[api.Code]int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.byCode)
}

func isNodeFull(code api.Code) bool {
	return code == api.CodeNoCapacity || code == api.CodeMemoryPressure || code == api.CodeDiskPressure
}

// LacksRoom tells a refusal that the end of other VMs may mend.
func LacksRoom(err error) bool {
	refusal, ok := errors.AsType[*api.Error](err)
	return ok && (isNodeFull(refusal.Code) || refusal.Code == api.CodeQuotaExceeded && !tenancy.IsOutOfStorage(refusal))
}
