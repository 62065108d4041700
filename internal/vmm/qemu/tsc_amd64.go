package qemu

import "time"

func readTSC() int64

// tscKHz measures this CPU's time-stamp counter, which emulated guests see as
// their own. Linux does not publish its rate.
func tscKHz() (int64, error) {
	start, startTicks := sampleTSC()
	time.Sleep(50 * time.Millisecond)
	end, endTicks := sampleTSC()
	return (endTicks - startTicks) * int64(time.Millisecond) / int64(end.Sub(start)), nil
}

// sampleTSC reads both clocks at one instant: the least disturbed of many tries.
func sampleTSC() (at time.Time, ticks int64) {
	best := int64(1) << 62
	for range 100 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if after-before < best {
			best, at, ticks = after-before, now, before+(after-before)/2
		}
	}
	return at, ticks
}
