package clock

import (
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"testing"
	"time"
)

const day = 24 * time.Hour

// A machine is a host whose clock a test sets.
type machine struct {
	Host
	*Clock
	uptime time.Duration
	file   string
}

func newMachine(t *testing.T, synchronised bool) *machine {
	m := &machine{Host: Host{"first", time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC), synchronised}, file: filepath.Join(t.TempDir(), "clock.json")}
	m.startNode()
	return m
}

func (m *machine) time() time.Time { return m.Booted.Add(m.uptime) }

func (m *machine) startNode() {
	m.Clock = Open(m.file, m.time, func() Host { return m.Host }, slog.New(slog.DiscardHandler))
}

func (m *machine) jump(by time.Duration) {
	m.Booted = m.Booted.Add(by)
	m.Read()
}

func (m *machine) want(t *testing.T, noted time.Time, age time.Duration, doubted bool) {
	t.Helper()
	if r := m.Read(); r.Since(noted) != age || (r.Doubt() != "") != doubted {
		t.Errorf("the age is %v and the doubt %q; want %v and %t", r.Since(noted), r.Doubt(), age, doubted)
	}
}

func TestAJumpIsNotTime(t *testing.T) {
	m := newMachine(t, true)
	old, noted := m.time().Add(-20*day), m.time()
	m.uptime += time.Hour
	m.want(t, old, 20*day+time.Hour, false)
	m.Booted = m.Booted.Add(400 * day) // while no node runs
	m.startNode()
	m.want(t, noted, time.Hour, true)
	m.want(t, old, time.Hour, true)
	m.uptime += time.Hour
	m.want(t, old, 20*day+2*time.Hour, false)

	ahead := m.time()
	m.jump(-400 * day)
	m.uptime += time.Hour
	m.want(t, ahead, time.Hour, false)
}

func TestAnUnsynchronisedHostCountsWhatItMeasured(t *testing.T) {
	m := newMachine(t, false)
	noted := m.time()
	m.uptime += time.Hour
	m.startNode()
	m.want(t, noted, time.Hour, true)

	// It comes back with a clock that is far ahead.
	m.BootID, m.Booted, m.uptime = "second", m.time().Add(400*day), 0
	m.startNode()
	m.uptime += time.Minute
	m.want(t, noted, time.Minute, true)
	m.Synchronised = true
	m.jump(-399 * day)
	m.uptime += time.Hour
	m.want(t, noted, day+2*time.Hour+time.Minute, false)
}

func TestNoJumpsMakeAnythingOlderThanItIs(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	span := func() time.Duration { return time.Minute << random.IntN(19) }
	for range 5 {
		m, noted := newMachine(t, true), map[time.Duration]time.Time{}
		for range 3 * maxJumps {
			noted[m.uptime] = m.time()
			m.uptime += span()
			m.Synchronised = random.IntN(4) > 0
			m.jump(span() * time.Duration(random.IntN(3)-1))
			m.uptime += span()
			for then, at := range noted {
				if age := m.Read().Since(at); age > m.uptime-then {
					t.Fatalf("what is %v old counts as %v", m.uptime-then, age)
				}
			}
		}
	}
}

func TestThisHostHasABootID(t *testing.T) {
	if h := ThisHost(); h.BootID == "" || !h.Booted.Before(time.Now()) {
		t.Errorf("the host is %+v", h)
	}
}
