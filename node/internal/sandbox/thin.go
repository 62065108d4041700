package sandbox

import (
	"time"

	"github.com/kilnvm/kiln/node/internal/state"
)

// keptWhole is how many of the newest rolling checkpoints are never thinned.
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

// thin picks the rolling checkpoints to delete. Of each period it keeps the first.
// Periods are aligned to the clock and nest, so a choice made today never removes
// what tomorrow's would keep.
func thin(checkpoints []state.Checkpoint, now time.Time, retention time.Duration) (doomed []string) {
	newer := 0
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
		age := now.Sub(c.Taken)
		period := spacing(age)
		if age > retention || newer >= keptWhole && c.Taken.Truncate(period).Equal(lastKept.Truncate(period)) {
			doomed = append(doomed, c.ID)
		} else {
			lastKept = c.Taken
		}
	}
	return doomed
}
