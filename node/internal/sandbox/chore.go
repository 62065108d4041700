package sandbox

import "time"

// retryAfter is the wait after a chore has failed.
const retryAfter = 5 * time.Second

// chores is the progress of what the node does to one sandbox unasked.
type chores struct {
	lifecycle, store, fence chore
	halt, restrain          chore
	save, sleep             chore
	lastRolling             time.Time
	volumes                 volumeSaves
}

type chore struct {
	running   bool
	notBefore time.Time
}

// start does a chore in the background, unless it is under way or has just failed.
func (sb *sandbox) start(c *chore, do func() error) {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	if c.running || time.Now().Before(c.notBefore) {
		return
	}
	c.running = true
	r := sb.recorder
	r.tasks.Go(func() {
		err := do()
		sb.mu.Lock()
		defer sb.mu.Unlock()
		c.running = false
		if unlessGone(err) != nil && r.tasks.life.Err() == nil {
			r.log.Warn("background work failed; trying again", "sandbox", sb.id, "error", err)
			c.notBefore = time.Now().Add(retryAfter)
		}
	})
}
