package expiry

import (
	"time"

	"github.com/kilnvm/kiln/node/internal/state"
)

// keptWhole is how many of the newest rolling checkpoints are never thinned, however old.
const keptWhole = 10

// spacing is how far apart the older ones are kept.
func spacing(age time.Duration) time.Duration {
	switch {
	case age < time.Hour:
		return 10 * time.Minute
	case age < 24*time.Hour:
		return time.Hour
	default:
		return 24 * time.Hour
	}
}

// Thin picks the rolling checkpoints to delete. Of each period it keeps the first.
// Periods are aligned to the clock and nest, so a choice made today never removes
// what tomorrow's would keep. The one that a recovery would use stays too.
func (p Policy) Thin(record *state.Sandbox, since func(time.Time) time.Duration) (doomed []string) {
	checkpoints, spared, newer := record.Checkpoints, record.RecoveryPoint(), 0
	for _, c := range checkpoints {
		if c.Rolling {
			newer++
		}
	}
	var lastKept time.Time
	for _, c := range checkpoints {
		if !c.Rolling {
			continue
		}
		newer--
		age := since(c.Taken)
		period := spacing(age)
		needless := age > p.CheckpointRetention || c.Taken.Truncate(period).Equal(lastKept.Truncate(period))
		if needless && newer >= keptWhole && (spared == nil || c.ID != spared.ID) {
			doomed = append(doomed, c.ID)
		} else {
			lastKept = c.Taken
		}
	}
	return doomed
}
