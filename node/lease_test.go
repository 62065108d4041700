package node

import (
	"testing"
	"time"
)

func TestALeaseNeedsTimeAndAMargin(t *testing.T) {
	for times, good := range map[[2]time.Duration]bool{
		{0, 0}: true, {3 * time.Second, time.Second}: true, {time.Hour, 3 * time.Minute}: true,
		{time.Second, 0}: false, {-time.Minute, 0}: false, {2 * time.Hour, time.Hour}: false,
		{0, -time.Second}: false, {0, time.Millisecond}: false, {time.Hour, 0}: false,
	} {
		config := DefaultConfig()
		config.Cluster.Lease.Duration, config.Cluster.LeaseMargin.Duration = times[0], times[1]
		if err := config.checkAll(); good != (err == nil) {
			t.Errorf("a lease and margin of %v: got %v", times, err)
		}
	}
}
