package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
)

// conflictTries are spread over about 2.5 s.
const conflictTries = 8

// RetryConflicts repeats change, which reads an object and writes it on condition, while
// it fails with ErrConflict. It is for objects with few writers, and takes conflicts
// that do not end for a fault of the store.
func RetryConflicts(ctx context.Context, change func() error) error {
	backoff := retry.Backoff{Next: 40 * time.Millisecond, Max: 3 * time.Second, Jitter: true}
	for try := 1; ; try++ {
		err := change()
		if !errors.Is(err, ErrConflict) {
			return err
		}
		if try == conflictTries {
			return fmt.Errorf("%w: it has refused %d writes in a row (%s)", ErrUnavailable, try, err.Error())
		}
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
	}
}
