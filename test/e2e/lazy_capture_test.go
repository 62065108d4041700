package e2e

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
)

func TestLazyStartsAreCapturedAndOutliveTheirSource(t *testing.T) {
	f, template := newBallastFleet(t)
	ctx, first := t.Context(), f.join(t)
	// Once the record has gone, a collector has been through the tenant's packs.
	awaitCollected := func(snapshot string) { f.awaitObjects(t, "tenants/default/snapshots/"+snapshot+".", 0) }

	f.throttle(t, slowly)
	var boxes [4]box
	for i := range boxes {
		boxes[i] = first.createHere(t, ofBallast)
	}
	f.throttle(t, dripping)
	paused, forked, source, doomed := boxes[0], boxes[1], boxes[2], boxes[3]
	eventually(t, func() error { return unless(first.pins(t) > 0, "the store has no pin") })
	doomed.wantFetching().delete()
	check(t, first.DeleteTemplate(ctx, ballast))
	awaitCollected(template.BuildID)

	var captures errgroup.Group
	var children []api.Sandbox
	var checkpoint *api.Checkpoint
	for _, b := range boxes[:3] {
		b.wantFetching()
	}
	soon, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	captures.Go(func() error { return failure(first.Pause(soon, paused.ID, stored)) })
	captures.Go(func() (err error) {
		children, err = first.Fork(soon, forked.ID, api.ForkRequest{})
		return err
	})
	captures.Go(func() (err error) {
		checkpoint, err = first.CreateCheckpoint(soon, source.ID, api.CheckpointRequest{Wait: api.DurabilityStored})
		return err
	})
	time.Sleep(time.Second)
	f.lift()
	check(t, captures.Wait())
	for _, b := range []box{forked, {children[0], first.testNode, t}} {
		b.verify()
		b.delete()
	}
	source.pause(stored)
	f.awaitObjects(t, first.pinPrefix(), 0)
	first.wantNoStrays(t)
	first.leave()

	second := f.join(t)
	f.throttle(t, briskly)
	heir := second.createHere(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: source.ID, Checkpoint: checkpoint.ID}})
	f.throttle(t, dripping)
	source.through(second).delete()
	awaitCollected(checkpoint.ID)
	heir.wantFetching()
	f.lift()
	for _, b := range []box{heir, second.resumeHere(t, paused)} {
		b.verify()
		b.delete()
	}

	second.wantNoStrays(t)
	f.awaitObjects(t, "tenants/default/snapshots/", 0)
	f.awaitObjects(t, "tenants/default/data/", 0)
}
