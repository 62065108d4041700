package e2b

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b/uploads"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const (
	// buildPatience is how long a build waits for room.
	buildPatience = time.Hour
	// maxRuns bounds the starts of a build, which may be what keeps ending the node.
	maxRuns = 5
	// smallOrder is how much of a build's text may be stored on a low disk, to wait for room there.
	smallOrder = 16 << 10
	// maxIDs leaves a build room for other tags than its ids.
	maxIDs = 56
)

// An order is what the tracker keeps of a build, so that a restarted node can go on with it.
type order struct {
	// ID is the SDK's for the build.
	ID     string `json:"id"`
	Tenant string `json:"tenant"`
	// Request has no logins. It has its Dockerfile once the SDK has sent the steps, and the rest
	// comes with that.
	Request api.BuildRequest `json:"request"`
	// KeyHash stands for the caller's key, which is not kept.
	KeyHash  string   `json:"key_hash,omitempty"`
	HadLogin bool     `json:"had_login,omitempty"`
	Uploads  []string `json:"uploads,omitempty"`
	// Steps are those of its script.
	Steps []string `json:"steps,omitempty"`
	Runs  int      `json:"runs,omitempty"`
}

func (o *order) started() bool { return o.Request.Dockerfile != nil }

// Resume takes up the builds that an earlier node has left under way. It comes before any request.
// v1 is this node's API.
func (s *Server) Resume(v1 http.Handler) {
	for _, b := range s.Builds.Unfinished() {
		if err := s.resume(b, v1); err != nil {
			b.End(api.BuildEvent{Error: problem.From(err, api.CodeInternal)})
		}
	}
}

// Run drops what has waited too long. It returns when the node stops and its builds have let go.
func (s *Server) Run() {
	for retry.Sleep(s.Stopping, time.Minute) == nil {
		for _, b := range s.Builds.Unfinished() {
			s.expire(b)
		}
		if err := s.Uploads.Expire(); err != nil {
			s.Log.Warn("cannot remove an old upload", "error", err)
		}
	}
	s.closing.Lock()
	s.closed = true
	s.closing.Unlock()
	s.running.Wait()
}

func (s *Server) resume(b *activity.Build, v1 http.Handler) error {
	var o order
	if err := b.Order(&o); err != nil || !o.started() {
		return err
	}
	if o.Runs >= maxRuns {
		return api.Errorf(api.CodeInterrupted, "the node has restarted %d times during the build; build again", o.Runs)
	}
	b.Print("The node has restarted, and takes the build up again")
	return s.start(b, o, nil, v1)
}

// expire ends a build whose steps have not come.
func (s *Server) expire(b *activity.Build) {
	state, _ := b.State()
	if time.Since(state.StartedAt) <= uploads.KeepTime {
		return
	}
	_ = s.unlessStarted(s.Stopping, b, func(order) error {
		b.End(api.BuildEvent{Error: api.Errorf(api.CodeBuildFailed, "the build's steps have not come within an hour; build again")})
		return nil
	})
}

// unlessStarted calls do if b still waits for its steps, and nothing else starts b meanwhile.
func (s *Server) unlessStarted(ctx context.Context, b *activity.Build, do func(order) error) error {
	state, _ := b.State()
	unlock, err := s.starting.Lock(ctx, state.ID)
	if err != nil {
		return err
	}
	defer unlock()
	var o order
	if state, _ = b.State(); state.State != api.BuildRunning {
		return nil
	}
	if err := b.Order(&o); err != nil || o.started() {
		return err
	}
	return do(o)
}

// start stores an order and runs it in the background. If the node stops, the next one runs it.
func (s *Server) start(b *activity.Build, o order, logins map[string]*api.Credentials, v1 http.Handler) error {
	release, err := s.Uploads.Hold(o.Tenant, o.Uploads)
	if err != nil {
		return err
	}
	o.Runs++
	if err := b.Keep(o.ID, o); err != nil {
		release()
		return err
	}
	s.closing.Lock()
	defer s.closing.Unlock()
	if s.closed {
		return nil
	}
	b.SetWaiting(false)
	s.running.Go(func() {
		defer release()
		built, err := s.build(b, o, logins, v1)
		switch code := api.CodeOf(err); {
		case err == nil:
			b.End(api.BuildEvent{Template: built})
		case s.Stopping.Err() != nil:
		case o.HadLogin && logins == nil && (code == api.CodeImageDenied || code == api.CodeImageNotFound):
			b.End(api.BuildEvent{Error: api.Errorf(code, "the node has restarted, and keeps no registry's login; build again: %v", err)})
		default:
			b.End(api.BuildEvent{Error: asLimit(problem.From(err, api.CodeInterrupted), "builds")})
		}
	})
	return nil
}

// build calls /v1 as the order's caller, who loses the build with the key.
func (s *Server) build(b *activity.Build, o order, logins map[string]*api.Credentials, v1 http.Handler) (*api.Template, error) {
	ctx := tenancy.WithKeyHash(s.Stopping, o.KeyHash)
	client, err := backgroundClient(v1, s.Log)
	if err != nil {
		return nil, err
	}
	request := o.Request
	request.Logins, request.WaitForRoomSeconds = logins, int64(buildPatience/time.Second)
	for {
		archive, w := io.Pipe()
		go func() { w.CloseWithError(s.writeContext(w, o.Tenant, o.Uploads)) }()
		built, err := client.BuildTemplate(activity.WithBuild(ctx, b), request, archive, nil)
		_ = archive.Close()
		if err == nil {
			state, _ := b.State()
			if err := s.tagWithID(ctx, client, o, built.BuildID, state.StartedAt); err != nil {
				s.Log.Warn("cannot give a build its id as a tag", "template", built.Name, "error", err)
			}
			return built, nil
		}
		// A host that has just been updated takes no changes until it has passed its trial.
		if api.CodeOf(err) != api.CodeHostBusy || retry.Sleep(ctx, 5*time.Second) != nil {
			return nil, err
		}
	}
}

// tagWithID lets NAME:ID stand for a build. Of the build's other ids it keeps those that have got it
// since the order came. Other builds lose theirs if they have no other tag, or else the ids would
// keep every build from being collected.
func (s *Server) tagWithID(ctx context.Context, v1 *api.Client, o order, buildID string, since time.Time) error {
	name, _ := splitRef(o.Request.Name)
	unlock, err := s.tagging.Lock(ctx, o.Tenant+"/"+name)
	if err != nil {
		return err
	}
	defer unlock()
	concurrent := func(id string) bool {
		other, err := s.Builds.Find(s.tenant(o.Tenant), id)
		if err != nil {
			return false
		}
		state, _ := other.State()
		return state.State == api.BuildRunning || !state.EndedAt.Before(since)
	}
	builds, err := v1.ListBuilds(ctx, name)
	kept := 0
	for _, b := range builds {
		for _, id := range slices.DeleteFunc(slices.Clone(b.Tags), func(tag string) bool { return !uuidPattern.MatchString(tag) }) {
			switch same := b.BuildID == buildID; {
			case same && concurrent(id):
				kept++
			case same || len(shownTags(b.Tags)) == 0:
				err = cmp.Or(err, v1.UntagTemplate(ctx, name, id))
			}
		}
	}
	if kept >= maxIDs {
		return err
	}
	_, tagErr := v1.TagTemplate(ctx, buildID, o.ID)
	return cmp.Or(tagErr, err)
}
