package ownertest

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestTheCheckTellsGoodHistoriesFromBad(t *testing.T) {
	born, offered := Write{"a", 1, "running", 1}, Write{"a", 1, "paused", 2}
	moved := []Event{born, Act{"a", 7}, offered, Stored{7}, Write{"b", 2, "paused", 3}, Write{"b", 2, "running", 4}}
	after := func(events ...Event) []Event { return append(moved[:len(moved):len(moved)], events...) }
	recovered := Write{"c", 3, "running", 5}
	for name, c := range map[string]struct {
		events []Event
		good   bool
	}{
		"a move":                          {after(Act{"b", 8}), true},
		"a recovery that loses some work": {after(Act{"b", 20}, recovered, Act{"c", 8}), true},
		"a former owner acts":             {after(Act{"b", 8}, Act{"a", 9}), false},
		"a stale copy acts":               {after(recovered, Act{"b", 0}), false},
		"a paused sandbox acts":           {[]Event{born, offered, Act{"a", 1}}, false},
		"a resume from an older snapshot": {after(Act{"b", 7}), false},
		"a recovery behind a pause":       {after(Act{"b", 20}, recovered, Act{"c", 7}), false},
		"two takers win":                  {after(recovered, Write{"a", 3, "running", 5}), false},
		"a take with no new epoch":        {after(Write{"c", 2, "running", 5}), false},
		"a deleted sandbox comes back":    {after(Write{"b", 2, "deleted", 5}, Write{"c", 3, "running", 6}), false},
	} {
		synctest.Test(t, func(t *testing.T) {
			var h History
			for _, e := range c.events {
				time.Sleep(time.Second)
				h.Add("s", time.Now(), e)
			}
			if err := h.Check(); c.good != (err == nil) {
				t.Errorf("%s: got %v", name, err)
			}
		})
	}
}
