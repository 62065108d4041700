package e2b

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
)

const (
	// keepTime is how long a build that is not running, or an upload, is kept unused.
	keepTime = time.Hour
	// maxBuilds is for each tenant. Past it, the oldest that has ended is forgotten.
	maxBuilds = 32
	// maxLog is for each build. Past it, the oldest lines go.
	maxLog = 1 << 20
)

// The states of a build.
const (
	statusWaiting  = "waiting"
	statusBuilding = "building"
	statusReady    = "ready"
	statusError    = "error"
)

// A build is kept in memory for its SDK to poll.
type build struct {
	tenant  string
	request api.BuildRequest // less the recipe

	mu      sync.Mutex
	status  string
	changed time.Time
	reason  object
	lines   []logLine
	dropped int64 // lines
	bytes   int
}

type logLine struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
}

func (l logLine) size() int { return len(l.Message) + 64 }

func (b *build) log(message string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	line := logLine{time.Now().UTC(), "info", message}
	b.lines, b.bytes = append(b.lines, line), b.bytes+line.size()
	for b.bytes > maxLog {
		b.lines, b.bytes, b.dropped = b.lines[1:], b.bytes-b.lines[0].size(), b.dropped+1
	}
}

// show gives a page of the log. An SDK counts the lines that it gets to find its next
// offset, so each line that has gone is stood in for.
func (b *build) show(offset int64) object {
	b.mu.Lock()
	defer b.mu.Unlock()
	lines := []logLine{}
	for ; offset < b.dropped+int64(len(b.lines)) && len(lines) < maxPage; offset++ {
		if offset < b.dropped {
			lines = append(lines, logLine{b.changed, "debug", "(no longer kept)"})
		} else {
			lines = append(lines, b.lines[offset-b.dropped])
		}
	}
	shown := object{"status": b.status, "logs": []string{}, "logEntries": lines}
	if b.reason != nil {
		shown["reason"] = b.reason
	}
	return shown
}

// changeStatus changes the status if it is from.
func (b *build) changeStatus(from, to string, reason object) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.status != from {
		return false
	}
	b.status, b.reason, b.changed = to, reason, time.Now().UTC()
	return true
}

func (b *build) state() (status string, since time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.status, b.changed
}

type builds struct {
	mu      sync.Mutex
	byID    map[string]*build
	closed  bool
	running sync.WaitGroup
}

func (all *builds) add(id string, b *build) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	count, ended := 0, map[time.Time]string{}
	for id, other := range all.byID {
		if other.tenant == b.tenant {
			if status, since := other.state(); status == statusReady || status == statusError {
				ended[since] = id
			}
			count++
		}
	}
	if count >= maxBuilds && len(ended) == 0 {
		return api.Errorf(api.CodeQuotaExceeded, "a tenant has at most %d builds waiting or running on a node; let some end first", maxBuilds)
	} else if count >= maxBuilds {
		delete(all.byID, ended[slices.MinFunc(slices.Collect(maps.Keys(ended)), time.Time.Compare)])
	}
	if all.byID == nil {
		all.byID = map[string]*build{}
	}
	b.changeStatus("", statusWaiting, nil)
	all.byID[id] = b
	return nil
}

func (all *builds) find(tenant, id string) *build {
	all.mu.Lock()
	defer all.mu.Unlock()
	if b := all.byID[id]; b != nil && b.tenant == tenant {
		return b
	}
	return nil
}

// run starts a build, unless it has been started.
func (all *builds) run(b *build, s *script, do func() error) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.closed {
		return api.Errorf(api.CodeNoCapacity, "the node is stopping")
	}
	if !b.changeStatus(statusWaiting, statusBuilding, nil) {
		return nil
	}
	all.running.Go(func() {
		err := do()
		if err == nil {
			b.changeStatus(statusBuilding, statusReady, nil)
			return
		}
		if _, said := errors.AsType[*api.Error](err); !said {
			err = errors.Join(errors.New("the build was cut short"), err)
		}
		b.changeStatus(statusBuilding, statusError, object{"message": err.Error(), "step": s.stepOf(err), "logEntries": []logLine{}})
	})
	return nil
}

func (all *builds) expire(now time.Time) {
	all.mu.Lock()
	defer all.mu.Unlock()
	maps.DeleteFunc(all.byID, func(_ string, b *build) bool {
		status, since := b.state()
		return status != statusBuilding && now.Sub(since) > keepTime
	})
}

func (all *builds) close() {
	all.mu.Lock()
	all.closed = true
	all.mu.Unlock()
	all.running.Wait()
}
