package vmm

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

// scripted is a VMM whose threads are a function of the time since a call to it.
type scripted struct {
	Handle
	began   time.Time
	threads func(since time.Duration) []Thread
}

func (s scripted) Threads() []Thread { return s.threads(time.Since(s.began)) }

func TestOnlyASilenceWithNoCauseIsAHang(t *testing.T) {
	// thread has the shares of a CPU, in percent, that it gets for its own code and in the kernel.
	type thread struct {
		states       string // in turn, one at each look
		user, system int
	}
	const never = time.Hour
	for name, test := range map[string]struct {
		threads []thread
		saving  bool
		after   time.Duration
	}{
		"stopped":                         {[]thread{{"T", 0, 0}, {"T", 0, 0}}, false, HangPatience},
		"stopped in a capture":            {[]thread{{"T", 0, 0}}, true, HangPatience},
		"deadlocked":                      {[]thread{{"S", 0, 0}, {"S", 0, 0}}, false, HangPatience},
		"deadlocked beside a busy guest":  {[]thread{{"S", 0, 0}, {"R", 99, 1}}, false, HangPatience},
		"deadlocked in a capture":         {[]thread{{"S", 0, 0}}, true, 10 * HangPatience},
		"spinning":                        {[]thread{{"R", 100, 0}}, false, HangPatience},
		"in a long capture":               {[]thread{{"R", 50, 50}}, true, never},
		"in a capture to a slow reader":   {[]thread{{"S", 0, 1}}, true, never},
		"in a slow fsync":                 {[]thread{{"D", 0, 0}, {"R", 100, 0}}, false, never},
		"behind a worker's fsync":         {[]thread{{"S", 0, 0}, {"D", 0, 0}}, false, never},
		"now and then in a wait for disk": {[]thread{{"SSSSSSSD", 0, 1}}, false, never},
		"starved":                         {[]thread{{"R", 0, 0}, {"R", 100, 0}}, false, never},
		"behind a starved thread":         {[]thread{{"S", 0, 0}, {"R", 2, 0}}, false, never},
		"reclaiming memory":               {[]thread{{"R", 0, 100}}, false, never},
		"not to be read":                  {nil, false, never},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			slot := &Slot{}
			slot.Attach(scripted{began: began, threads: func(since time.Duration) (threads []Thread) {
				for id, th := range test.threads {
					state := th.states[int(since/(HangPatience/looks))%len(th.states)]
					threads = append(threads, Thread{ID: id, State: state, User: since * time.Duration(th.user) / 100, System: since * time.Duration(th.system) / 100})
				}
				return threads
			}})
			if test.saving {
				defer slot.MaySave()()
			}
			ctx, cancel := context.WithTimeout(t.Context(), never)
			defer cancel()
			hung := slot.Hangs(ctx, HangPatience, func(ctx context.Context) { <-ctx.Done() })
			if took := time.Since(began); hung != (test.after != never) || took != test.after {
				t.Errorf("%s: hung is %v after %v, want an answer after %v", name, hung, took, test.after)
			}
		})
	}
}

func TestTheAllowanceHasRoomForPageTables(t *testing.T) {
	for memory := int64(128 << 20); memory <= 1<<40; memory *= 2 {
		// The host and KVM each have 8 bytes for a page of 4 KiB, and their upper levels.
		if tables := 2 * (memory/512 + memory/512/512); Allowance(memory, 0)-memory < tables {
			t.Errorf("a guest of %d bytes has no room for %d of page tables", memory, tables)
		}
	}
}
