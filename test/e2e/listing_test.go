package e2e

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/kilnvm/kiln/api"
	"golang.org/x/sync/errgroup"
)

func TestUpdatesByRevisionLoseNothing(t *testing.T) {
	n, ctx := shared(t), t.Context()
	b := n.create(t, api.CreateRequest{})
	revision := func() string { return must(n.GetSandbox(ctx, b.ID))(t).Revision }

	var writers errgroup.Group
	for i := range 8 {
		writers.Go(func() error {
			for {
				read, err := n.GetSandbox(ctx, b.ID)
				if err == nil {
					labels := map[string]string{fmt.Sprint(i): ""}
					maps.Copy(labels, read.Labels)
					_, err = n.UpdateSandbox(ctx, b.ID, api.UpdateRequest{IfRevision: read.Revision, Labels: labels})
				}
				if api.CodeOf(err) != api.CodeRevisionMismatch {
					return err
				}
			}
		})
	}
	check(t, writers.Wait())
	equal(t, "the labels of eight writers", len(must(n.GetSandbox(ctx, b.ID))(t).Labels), 8)

	before := revision()
	b.pause(api.PauseRequest{})
	equal(t, "the revision after a pause", revision(), before)
	for _, change := range []api.UpdateRequest{
		{IdleSeconds: new(int64(600))}, {Size: api.Size{CPUs: 2}}, {Access: api.Access{Ingress: &api.Ingress{Public: true}}},
	} {
		change.IfRevision = revision()
		after := must(n.UpdateSandbox(ctx, b.ID, change))(t).Revision
		wantError(t, failure(n.UpdateSandbox(ctx, b.ID, api.UpdateRequest{IfRevision: change.IfRevision, Labels: map[string]string{}})), api.CodeRevisionMismatch, "read it again")
		equal(t, "the revision after a refusal", revision(), after)
	}
}

func TestLabelsPagesAndEvents(t *testing.T) {
	n, ctx := shared(t), t.Context()
	mine := map[string]string{"test": t.Name() + " <&=,é>"}
	cursor := must(n.ListSandboxes(ctx, api.ListOptions{Labels: mine}))(t).Cursor
	first := n.create(t, api.CreateRequest{Labels: mine})
	children := first.fork(2)
	children[0].pause(api.PauseRequest{})

	list := func(options api.ListOptions) (ids []string) {
		options.Labels = mine
		for s, err := range n.Sandboxes(ctx, options) {
			check(t, err)
			ids = append(ids, s.ID)
		}
		return ids
	}
	equal(t, "all, in pages of two", fmt.Sprint(list(api.ListOptions{Limit: 2})), fmt.Sprint([]string{first.ID, children[0].ID, children[1].ID}))
	equal(t, "one page's length", len(must(n.ListSandboxes(ctx, api.ListOptions{Labels: mine, Limit: 2}))(t).Sandboxes), 2)
	equal(t, "the paused", fmt.Sprint(list(api.ListOptions{State: api.StatePaused})), fmt.Sprint([]string{children[0].ID}))
	must(n.UpdateSandbox(ctx, children[1].ID, api.UpdateRequest{Labels: map[string]string{}}))(t)
	equal(t, "those that are still labelled", len(list(api.ListOptions{})), 2)

	children[0].resume()
	children[0].delete()
	var story []string
	var resumeFrom string
	for event, err := range n.Events(ctx, cursor, false) {
		if check(t, err); event.Sandbox == children[0].ID && event.Type != api.EventStored {
			story, resumeFrom = append(story, event.Type), event.Cursor
		}
	}
	equal(t, "the events", fmt.Sprint(story), fmt.Sprint([]string{api.EventCreated, api.EventPaused, api.EventResumed, api.EventDeleted}))

	var deleting sync.WaitGroup
	defer deleting.Wait()
	deleting.Go(func() { _ = n.DeleteSandbox(ctx, first.ID) })
	for event, err := range n.Events(ctx, resumeFrom, true) {
		if check(t, err); event.Sandbox == children[0].ID {
			t.Errorf("the event %+v came again", event)
		} else if event.Sandbox == first.ID {
			equal(t, "the next event", event.Type, api.EventDeleted)
			break
		}
	}
	for _, err := range n.Events(ctx, "otherx-1", false) {
		wantError(t, err, api.CodeCursorExpired, "list the sandboxes again")
	}
}

func TestAKeyMakesCreateAndForkSafeToRepeat(t *testing.T) {
	n, ctx := shared(t), t.Context()
	request := api.CreateRequest{Template: busybox, IdempotencyKey: t.Name()}
	ids, errs := make([]string, 3), make([]error, 3)
	var all sync.WaitGroup
	for i := range ids {
		all.Go(func() {
			var s *api.Sandbox
			if s, errs[i] = n.CreateSandbox(ctx, request); errs[i] == nil {
				ids[i] = s.ID
			}
		})
	}
	all.Wait()
	check(t, errors.Join(errs...))
	b := n.own(t, api.Sandbox{ID: ids[0]})
	equal(t, "the number of sandboxes", len(slices.Compact(ids)), 1)
	request.TimeoutSeconds = 5
	wantError(t, failure(n.CreateSandbox(ctx, request)), api.CodeIdempotencyMismatch, b.ID)

	fork := api.ForkRequest{IdempotencyKey: t.Name() + " fork"}
	child := n.own(t, must(n.Fork(ctx, b.ID, fork))(t)[0])
	equal(t, "the child of the repeat", must(n.Fork(ctx, b.ID, fork))(t)[0].ID, child.ID)
}
