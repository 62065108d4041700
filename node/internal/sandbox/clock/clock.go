// Package clock says how much time has surely passed, for whatever deletes by age.
//
// A time of day that was noted earlier is only as good as the host's clock. So a jump of
// that clock is not counted as time. And while the clock is unsynchronised or has just
// jumped, the only time that counts is what the boot clock has measured since a node first
// ran in this boot of the host.
package clock

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/durable"
)

const (
	// tolerance is the largest step of the clock that is not a jump.
	tolerance = 10 * time.Second
	// settling is how long the clock is in doubt after a jump.
	settling = 10 * time.Minute
	maxJumps = 32
	format   = 1
)

// A Clock is safe for concurrent use.
type Clock struct {
	path string
	now  func() time.Time
	host func() Host
	log  *slog.Logger

	mu      sync.Mutex
	history history
}

// history is the content of the clock's file.
type history struct {
	Format int `json:"format"`
	// BootID and Booted are the Host's, as of the last jump.
	BootID string    `json:"boot_id"`
	Booted time.Time `json:"booted"`
	// Watched is when the watch began in this boot, by the clock as it now stands.
	Watched time.Time `json:"watched"`
	// Jumps is oldest first. It is replaced, never changed.
	Jumps []jump `json:"jumps,omitempty"`
}

type jump struct {
	// At is the time just after it.
	At time.Time     `json:"at"`
	By time.Duration `json:"by"`
}

// Open keeps what it learns in the file at path. If that is unreadable, the watch begins
// anew. now tells the time, and only what host reports can be a jump.
func Open(path string, now func() time.Time, host func() Host, log *slog.Logger) *Clock {
	c := &Clock{path: path, now: now, host: host, log: log}
	if content, err := os.ReadFile(path); err != nil || json.Unmarshal(content, &c.history) != nil || c.history.Format != format {
		c.history = history{Format: format}
	}
	if h := host(); h.BootID == "" || h.BootID != c.history.BootID {
		c.history.BootID, c.history.Booted, c.history.Watched = h.BootID, h.Booted, now().Round(0)
		c.save()
	}
	return c
}

func (c *Clock) save() {
	content, err := json.Marshal(c.history)
	if err == nil {
		err = durable.WriteFile(c.path, content, 0o600)
	}
	if err != nil {
		c.log.Warn("cannot save what is known of the host's clock", "error", err)
	}
}

// Read looks at the host's clock.
func (c *Clock) Read() Reading {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The time is read first, so that it cannot be from after a jump that is not yet seen.
	now := c.now().Round(0)
	host := c.host()
	if by := host.Booted.Sub(c.history.Booted); by.Abs() > tolerance {
		now = c.now().Round(0)
		c.log.Warn("the host's clock has jumped", "by", by.Round(time.Second))
		c.history.Booted, c.history.Watched = host.Booted, c.history.Watched.Add(by)
		c.history.Jumps = withJump(c.history.Jumps, jump{now, by})
		c.save()
	}
	return Reading{Now: now, synchronised: host.Synchronised, watched: c.history.Watched, jumps: c.history.Jumps}
}

func withJump(jumps []jump, latest jump) []jump {
	jumps = append(slices.Clone(jumps), latest)
	for i := range jumps {
		jumps[i].At = earlier(jumps[i].At, latest.At)
	}
	if len(jumps) > maxJumps {
		jumps[1].By = max(jumps[0].By, 0) + max(jumps[1].By, 0)
		jumps = jumps[1:]
	}
	return jumps
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

// A Reading is the clock at one instant.
type Reading struct {
	Now time.Time

	synchronised bool
	watched      time.Time
	jumps        []jump
}

// Adjust moves a time that was noted before jumps to where the clock would now put it,
// or later if that is not known.
func (r Reading) Adjust(t time.Time) time.Time {
	for _, j := range r.jumps {
		if j.By > 0 && t.Before(j.At) {
			t = earlier(t.Add(j.By), j.At)
		}
	}
	if j := r.lastJump(); j.By < 0 && t.After(r.Now) && !t.After(j.At.Add(-j.By)) {
		return j.At
	}
	return t
}

func (r Reading) lastJump() jump {
	if len(r.jumps) == 0 {
		return jump{}
	}
	return r.jumps[len(r.jumps)-1]
}

// Since is the time that has surely passed since t.
func (r Reading) Since(t time.Time) time.Duration {
	age := r.Now.Sub(r.Adjust(t))
	if !r.synchronised || r.justJumped() {
		return min(age, r.Now.Sub(r.watched))
	}
	return age
}

func (r Reading) justJumped() bool { return r.Now.Sub(r.lastJump().At) < settling }

// Doubt says why the time of day is not trusted. It is empty if it is.
func (r Reading) Doubt() string {
	switch {
	case r.justJumped():
		return fmt.Sprintf("the host's clock has just jumped by %v", r.lastJump().By.Round(time.Second))
	case !r.synchronised:
		return "the host's clock is not synchronised"
	default:
		return ""
	}
}
