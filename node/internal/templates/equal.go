package templates

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/problem"
)

// A buildJob is the work for one order, and for those that join it. Each order starts its own,
// which looks up its images with the order's own credentials. If the same would go into another
// job, it ends there, and its order follows that one.
type buildJob struct {
	*job
	log activity.Log

	// The builder's lock guards these two.
	key    string // under which it is or was listed
	orders int

	// One of these may be set before done is closed.
	result *result
	joined *buildJob
}

var errJoined = errors.New("it has joined an equal build")

// start runs b in a job of its own, which its order must leave.
func (r *Builder) start(ctx context.Context, b *build, until time.Time) *buildJob {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	j := &buildJob{job: newJob(cancel, until), orders: 1}
	b.job = j
	go func() {
		defer close(j.done)
		defer b.close()
		j.err = problem.Contain(r.catalog.Log, func() error {
			return j.withRoom(ctx, b, func() error { return j.attempt(ctx, b) })
		})
		if j.err != nil {
			r.unlist(j)
		}
	}()
	return j
}

func (j *buildJob) attempt(ctx context.Context, b *build) error {
	log, stop := display.Pulse(j.log.Add)
	defer stop()
	err := b.withLimits(ctx, func(ctx context.Context) (err error) {
		j.result, err = b.run(ctx, log)
		return err
	})
	if j.joined != nil { // whatever else has ended the attempt
		return errJoined
	}
	return err
}

// joinEqual returns errJoined if an equal build is under way. Otherwise later ones may join b.
// source stands for b's images and files.
func (b *build) joinEqual(source string) error {
	request := b.request
	request.Name, request.Tags, request.Labels, request.WaitForRoomSeconds = "", nil, nil, 0
	if request.Dockerfile != nil {
		file := *request.Dockerfile
		file.Name, request.Dockerfile = "", &file
	}
	key, err := digestOf(b.template.Tenant, b.operator, request, source)
	if err != nil {
		return err
	}
	j := b.job
	j.mu.Lock()
	until := j.until
	j.mu.Unlock()

	b.mu.Lock()
	defer b.mu.Unlock()
	switch other := b.jobs[key]; {
	case j.key != "" || j.orders == 0 || b.admitted: // it has started over, or is being cancelled
	case other != nil && other.extend(until):
		other.orders++
		j.joined = other
		return errJoined
	default:
		j.key, b.jobs[key] = key, j
	}
	return nil
}

func digestOf(inputs ...any) (string, error) {
	encoded, err := json.Marshal(inputs)
	return fmt.Sprintf("%x", sha256.Sum256(encoded)), err
}

// unlist lets no more orders join j.
func (r *Builder) unlist(j *buildJob) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unlistLocked(j)
}

func (r *Builder) unlistLocked(j *buildJob) {
	if r.jobs[j.key] == j {
		delete(r.jobs, j.key)
	}
}

// leave takes an order out of j. The last one ends j, and waits until nothing is left of it.
func (r *Builder) leave(j *buildJob) {
	r.mu.Lock()
	j.orders--
	last := j.orders == 0
	if last {
		r.unlistLocked(j)
	}
	r.mu.Unlock()
	if !last {
		return
	}
	j.cancel()
	<-j.done
	if j.result != nil {
		j.result.release()
	}
	if j.joined != nil {
		r.leave(j.joined)
	}
}
