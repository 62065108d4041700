package main

import (
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

func addSleepFlags(flags *pflag.FlagSet, l *api.Lifecycle) {
	flags.Var(sleepAfterFlag(&l.SleepAfterSeconds), "sleep-after", "give its memory back once it has been quiet this long, with every connection kept; at first, as its tenant says, or else when its host is short of memory")
	flags.Var(parsedFlag{"duration", func(text string) error {
		l.TimerSlackSeconds = new(int64)
		return secondsFlag(l.TimerSlackSeconds).Set(text)
	}}, "timer-slack", "how late its own timers may be because it sleeps; 0 is exact; at first, 30s")
}

// sleepAfterFlag refuses 0, which could mean never, or at once.
func sleepAfterFlag(to *int64) parsedFlag {
	return inheritedFlag(to, "never", api.NeverSleep, "5s or 10m")
}
