package display

import (
	"fmt"
	"sync"
	"time"
)

// pulseAfter is how long a log may be silent. CI systems end a job that prints nothing.
const pulseAfter = 30 * time.Second

// Pulse returns a log that passes lines on, and adds one of its own whenever none has come for
// a while. It adds none once stop has returned.
func Pulse(log func(line string)) (pulsed func(line string), stop func()) {
	var mu sync.Mutex
	var timer *time.Timer
	last, stopped := time.Now(), false
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(pulseAfter, func() {
		mu.Lock()
		defer mu.Unlock()
		if !stopped {
			log(fmt.Sprintf("  still at work, after %v with no output", time.Since(last).Round(time.Second)))
			timer.Reset(pulseAfter)
		}
	})
	return func(line string) {
			mu.Lock()
			if last = time.Now(); !stopped {
				timer.Reset(pulseAfter)
			}
			mu.Unlock()
			log(line)
		}, func() {
			mu.Lock()
			defer mu.Unlock()
			stopped = true
			timer.Stop()
		}
}
