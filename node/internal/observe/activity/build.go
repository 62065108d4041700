package activity

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
)

// A Build is the state and the log of one caller's build or pull.
type Build struct {
	builds  *Builds
	log     Log
	ended   chan struct{}
	release func() // gives back its place among those under way
	warning sync.Once
	place   *fair.Item[*Build] // among those that have ended; guarded by the tracker's lock

	mu       sync.Mutex // guards the rest, and the build's file
	record   record
	appended int  // bytes of lines that the file has gained since it was written
	gone     bool // the tracker has dropped it
}

// A record is all of a build but its log.
type record struct {
	api.BuildLog
	Tenant string         `json:"tenant"`
	Last   api.BuildEvent `json:"last"`
	// Alias and Order are Keep's.
	Alias string          `json:"alias"`
	Order json.RawMessage `json:"order"`
}

func (b *Build) read() record {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.record
}

// State returns how the build stands and, once it has ended, its last event.
func (b *Build) State() (api.BuildLog, api.BuildEvent) {
	r := b.read()
	return r.BuildLog, r.Last
}

// Log is for reading. Print writes to it.
func (b *Build) Log() *Log { return &b.log }

// Print adds a line to the log.
func (b *Build) Print(text string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	line := Line{time.Now().UTC(), text}
	if b.log.add(line); b.isStored() {
		b.warn(b.appendToFile(line))
	}
}

// SetWaiting says whether the build waits, for room or for its files.
func (b *Build) SetWaiting(waiting bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.record.Waiting = waiting
}

// End adds the last event, which has a template or an error. Only the first call counts.
func (b *Build) End(last api.BuildEvent) {
	if b.end(last) {
		b.builds.keepEnded(b)
	}
}

func (b *Build) end(last api.BuildEvent) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	r := &b.record
	if r.State != api.BuildRunning {
		return false
	}
	r.Last, r.EndedAt, r.State, r.Waiting = last, time.Now().UTC(), api.BuildSucceeded, false
	if last.Error != nil {
		r.State = api.BuildFailed
	}
	if b.isStored() {
		b.warn(b.writeFile())
	}
	b.release()
	close(b.ended)
	return true
}

// Send passes on the log and any last event, until send returns false. With follow it waits
// for the build's end.
func (b *Build) Send(ctx context.Context, follow bool, send func(api.BuildEvent) bool) error {
	until, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		defer stop()
		if follow {
			select {
			case <-b.ended:
			case <-until.Done():
			}
		}
	}()
	b.log.Follow(until.Done(), func(text string) bool { return send(api.BuildEvent{Log: text}) })
	if r := b.read(); r.State != api.BuildRunning {
		send(r.Last)
		return nil
	}
	return ctx.Err()
}

type buildKey struct{}

// WithBuild marks a request, made within the process, as the work of a build that its maker
// has begun and will end.
func WithBuild(ctx context.Context, b *Build) context.Context {
	return context.WithValue(ctx, buildKey{}, b)
}

// BuildOf returns the build of WithBuild, or nil.
func BuildOf(ctx context.Context) *Build {
	b, _ := ctx.Value(buildKey{}).(*Build)
	return b
}
