// Package ownertest records what the nodes of a fleet do with sandboxes, and checks that
// each could have been one machine, in one place at a time.
package ownertest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
)

// An Event is a Write, an Act or a Stored.
type Event interface {
	// apply reports whether the event can happen to a sandbox, which it then changes.
	apply(*sandbox) bool
}

// sandbox is the model.
type sandbox struct {
	owner Write
	// count is the highest that it has shown, and kept the highest in a stored pause.
	count, kept int
}

// A Write is a version of an ownership record that the store has accepted.
type Write struct {
	Node    string `json:"node"`
	Epoch   uint64 `json:"epoch"`
	State   string `json:"state"`
	Counter uint64 `json:"counter"`
}

func (w Write) apply(s *sandbox) bool {
	was := s.owner
	s.owner = w
	if w.Epoch != was.Epoch && was.State == "running" {
		s.count = s.kept // it is taken with no pause, and so may lose what it did since one
	}
	return was == Write{} || was.State != "deleted" && w.Counter == was.Counter+1 &&
		(w.Epoch == was.Epoch+1 || w.Epoch == was.Epoch && w.Node == was.Node)
}

// An Act is an effect that a sandbox has had on the world, by way of a node.
type Act struct {
	Node string
	// Count, if not zero, is a number that the sandbox keeps in memory and raises for each act.
	Count int
}

func (a Act) apply(s *sandbox) bool {
	fresh := a.Count == 0 || a.Count > s.count
	s.count = max(s.count, a.Count)
	return fresh && (s.owner == Write{} || s.owner.Node == a.Node && s.owner.State == "running")
}

// Stored is a pause that was acknowledged as stored, after the sandbox had shown Count.
type Stored struct{ Count int }

func (p Stored) apply(s *sandbox) bool {
	s.kept = max(s.kept, p.Count)
	s.count = max(s.count, s.kept)
	return true
}

// A History is safe for concurrent use. The zero value is empty.
type History struct {
	mu     sync.Mutex
	origin time.Time
	events map[string][]porcupine.Operation
}

// Add records an event that happened at some instant between began and now.
func (h *History) Add(id string, began time.Time, e Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.events == nil {
		h.origin, h.events = began, map[string][]porcupine.Operation{}
	}
	h.events[id] = append(h.events[id], porcupine.Operation{Input: e, Call: int64(began.Sub(h.origin)), Return: int64(time.Since(h.origin))})
}

// AddObject records a write that the store has accepted, if it is of an ownership record.
// content may be wrapped as S3 clients wrap it.
func (h *History) AddObject(key string, content []byte, began time.Time) {
	_, id, _ := strings.Cut(key, "/owners/")
	var w Write
	if at := bytes.Index(content, []byte(`{"format":`)); id != "" && at >= 0 && json.NewDecoder(bytes.NewReader(content[at:])).Decode(&w) == nil {
		h.Add(id, began, w)
	}
}

// Events returns those of one sandbox, in the order in which they were added.
func (h *History) Events(id string) (events []Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, op := range h.events[id] {
		events = append(events, op.Input.(Event))
	}
	return events
}

var model = porcupine.Model{
	Init: func() any { return sandbox{} },
	Step: func(state, input, _ any) (bool, any) {
		s := state.(sandbox)
		ok := input.(Event).apply(&s)
		return ok, s
	},
}

// Check looks for an order of each sandbox's events that agrees with their times, and in
// which only its owner acts, no ownership record is overwritten unseen, no stretch of its
// life is run twice unless it was recovered, and no recovery goes back behind a stored
// pause. If there is none, the error shows where the longest one ends.
func (h *History) Check() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(h.events)) {
		ops := h.events[id]
		if porcupine.CheckOperations(model, ops) {
			continue
		}
		_, info := porcupine.CheckOperationsVerbose(model, ops, 0)
		longest := 0
		for _, order := range info.PartialLinearizations()[0] {
			longest = max(longest, len(order))
		}
		var text strings.Builder
		for _, op := range ops[max(longest-12, 0):min(longest+12, len(ops))] {
			fmt.Fprintf(&text, "\n%9.3f to %9.3f  %T%+[3]v", time.Duration(op.Call).Seconds(), time.Duration(op.Return).Seconds(), op.Input)
		}
		return fmt.Errorf("no order explains more than %d of the %d events of the sandbox %s; about there they are:%s", longest, len(ops), id, text.String())
	}
	return nil
}
