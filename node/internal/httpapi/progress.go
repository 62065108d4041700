package httpapi

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// refusalTime is how long an answer's status waits to learn whether its build has room.
const refusalTime = 3 * time.Second

// A trackedBuild is a request's entry in the tracker.
type trackedBuild struct {
	*activity.Build
	end func(api.BuildEvent)
}

// track begins an entry, unless the request is the work of one that its maker will end.
func (s *Server) track(ctx context.Context, name string) (trackedBuild, error) {
	if b := activity.BuildOf(ctx); b != nil {
		return trackedBuild{b, func(api.BuildEvent) {}}, nil
	}
	b, err := s.Recent.Builds.Begin(tenant(ctx), name)
	return trackedBuild{b, b.End}, err
}

type buildFunc func(context.Context, templates.Progress) (*api.Template, error)

// streamBuild answers with the progress of a build or a pull, and ends its entry. An error of no
// known kind gets the code failure. A prompt refusal is the answer itself, as schedulers expect.
func (s *Server) streamBuild(ctx context.Context, b trackedBuild, failure api.Code, run buildFunc) (*huma.StreamResponse, error) {
	var last api.BuildEvent
	accepted, ended := make(chan struct{}), make(chan struct{})
	accept := sync.OnceFunc(func() { close(accepted) })
	go func() {
		defer close(ended)
		last = s.runBuild(ctx, b, failure, run, accept)
		b.end(last)
	}()
	select {
	case <-accepted:
	case <-time.After(refusalTime):
	case <-ended:
		if last.Error != nil && refusals[last.Error.Code] {
			return nil, last.Error
		}
	}
	return lines(func(send func(any) bool) {
		b.Log().Follow(ended, func(line string) bool { return send(api.BuildEvent{Log: line}) })
		<-ended
		send(last)
	}), nil
}

var refusals = map[api.Code]bool{api.CodeNoCapacity: true, api.CodeMemoryPressure: true, api.CodeDiskPressure: true, api.CodeQuotaExceeded: true}

// runBuild returns the last event. It calls accept once the build has room, or waits for that.
func (s *Server) runBuild(ctx context.Context, b trackedBuild, failure api.Code, run buildFunc, accept func()) api.BuildEvent {
	ctx, cancel := s.untilStopping(ctx)
	defer cancel()
	progress := templates.Progress{
		Log: func(line string) { b.Print(vmm.Printable(line)) },
		Room: func(waiting bool) {
			b.SetWaiting(waiting)
			accept()
		},
	}
	var t *api.Template
	err := problem.Contain(s.Log, func() (err error) {
		t, err = run(ctx, progress)
		return err
	})
	if s.Metrics.Built(err == nil); err != nil {
		state, _ := b.State()
		s.Log.WarnContext(ctx, "a build failed", "template", state.Template, "error", err)
		return api.BuildEvent{Error: cmp.Or(accessLost(ctx), problem.From(err, failure))}
	}
	s.Log.InfoContext(ctx, "template baked", "template", t.Name, "build", t.BuildID, "from", t.Image)
	return api.BuildEvent{Template: t}
}
