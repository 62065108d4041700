package httpapi

import (
	"context"
	"sync"
	"unicode/utf8"

	"github.com/kilnvm/kiln/api"
)

// exec collects a command's output into one answer.
func (s *Server) exec(ctx context.Context, in *execInput) (*body[api.ExecResult], error) {
	o, err := s.start(ctx, in, true)
	if err != nil {
		return nil, err
	}
	defer o.Close()
	result, owner := api.ExecResult{ProcessID: o.process.ID}, tenant(ctx)
	collected, starved := map[string][]byte{}, false
	err = o.each(true, func(event api.ProcessEvent) bool {
		data := event.Data[:min(len(event.Data), api.MaxCollectedOutput-len(collected[event.Type]))]
		// Room that turns up later is not used, which would leave a hole.
		if starved = starved || !s.held.add(owner, len(data)); starved {
			data = nil
		}
		collected[event.Type] = append(collected[event.Type], data...)
		result.Truncated = result.Truncated || event.Type == api.EventGap || len(data) < len(event.Data)
		if event.Exit != nil {
			result.Exit = *event.Exit
		}
		return true
	})
	size := len(collected[api.EventStdout]) + len(collected[api.EventStderr])
	context.AfterFunc(ctx, func() { s.held.add(owner, -size) }) // once the answer is sent
	result.Stdout, result.StdoutBytes = text(collected[api.EventStdout])
	result.Stderr, result.StderrBytes = text(collected[api.EventStderr])
	return answer(result, err)
}

// maxHeld bounds the output in all of a tenant's answers that are under way.
const maxHeld = 128 << 20

// heldOutput counts those bytes.
type heldOutput struct {
	mu       sync.Mutex
	byTenant map[string]int
}

// add reports false, and adds nothing, if there is no room.
func (h *heldOutput) add(tenant string, size int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch total := h.byTenant[tenant] + size; {
	case total > maxHeld:
		return false
	case total == 0:
		delete(h.byTenant, tenant)
	default:
		h.byTenant[tenant] = total
	}
	return true
}

// text keeps the exact bytes beside a string that JSON cannot carry unchanged.
func text(data []byte) (string, []byte) {
	if utf8.Valid(data) {
		return string(data), nil
	}
	return string(data), data
}
