package retry_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
)

func TestPausesDoubleUpToTheLongest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, jitter := range []bool{false, true} {
			b := retry.Backoff{Next: time.Second, Max: 5 * time.Second, Jitter: jitter}
			for _, full := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second, 5 * time.Second, 5 * time.Second} {
				start := time.Now()
				err := b.Wait(t.Context())
				if took := time.Since(start); err != nil || took > full || (took < full) != jitter {
					t.Errorf("with jitter %v, a pause of %v took %v: %v", jitter, full, took, err)
				}
			}
		}
	})
}

func TestAPauseEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		if err := retry.Sleep(ctx, time.Hour); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) != time.Second {
			t.Errorf("after %v: %v", time.Since(start), err)
		}
	})
}
