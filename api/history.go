package api

// MaxHistory is the most events that a History has.
const MaxHistory = 1000

// History is what has happened to one sandbox.
type History struct {
	Events []Event `json:"events" doc:"The latest 1,000 of those that are kept, oldest first."`

	Unanswered []string `json:"unanswered,omitempty" doc:"The nodes of the fleet that did not answer. Whatever happened on them is missing."`
}

// Deletion returns the event of the sandbox's delete, or nil if the history has none.
func (h *History) Deletion() *Event {
	for i, e := range h.Events {
		if e.Type == EventDeleted {
			return &h.Events[i]
		}
	}
	return nil
}
