package e2e

import (
	"crypto/md5"
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// growth is what an act adds to the store.
func (f lazyFleet) growth(t testing.TB, act func()) int64 {
	before := f.storedBytes(t)
	act()
	return f.storedBytes(t) - before
}

// wantFromBucket bounds what the bucket sends for a start, until the sandbox has all.
func (f lazyFleet) wantFromBucket(t testing.TB, most int64, start func() box) box {
	t.Helper()
	before := f.traffic(t)
	b := start()
	b.awaitFetched()
	sent := f.traffic(t).Since(before).Downloaded
	t.Logf("the bucket sent %.1f MiB, of at most %.1f", float64(sent)/mib, float64(most)/mib)
	if sent > most {
		t.Error("that is too much")
	}
	return b
}

func TestLazyStartsFetchNothingTwice(t *testing.T) {
	const slack = 4 * mib // for manifests, the indexes of packs, and the rest of a frame
	f := newLazyFleet(t)
	builder := f.join(t)
	builder.bakeBallast(t)
	builder.restart(t) // or else its card would name the template only at its next turn
	m := f.join(t)

	stage(t, "a peer serves a template", func(t *testing.T) {
		b := f.wantFromBucket(t, slack, func() box { return m.createHere(t, ofBallast) })
		b.verify()
		b.delete()
	})

	pauseChanged := func(t *testing.T) (b box, added int64) {
		b = builder.createHere(t, ofBallast)
		b.sh("churn")
		return b, f.growth(t, func() { b.pause(stored) })
	}
	t.Run("the former node serves a pause", func(t *testing.T) {
		b, _ := pauseChanged(t)
		// That is less than has changed on the disk, which arrives after the start.
		b = f.wantFromBucket(t, slack/2, func() box { return m.resumeHere(t, b) })
		b.verify()
		// It stays, since its deletion would shrink the store while that is measured.
	})

	paused, pauseAdded := pauseChanged(t)
	alikeAdded := f.growth(t, func() {
		builder.bakeLayers(t, api.BuildRequest{Name: "alike"}, bulkyImage(t, ballastSeed, ballastBulk, ballastLayer(), extraLayer()))
	})
	builder.leave()

	t.Run("a resume takes its template from the disk", func(t *testing.T) {
		f.wantFromBucket(t, pauseAdded+slack, func() box { return m.resumeHere(t, paused) }).verify()
	})

	t.Run("an alike template costs its difference", func(t *testing.T) {
		// It has a memory of its own, of about 25 MiB.
		if alikeAdded >= ballastBulk {
			t.Errorf("a layer of 10 MiB has added %.1f MiB to the store", float64(alikeAdded)/mib)
		}
		b := f.wantFromBucket(t, min(alikeAdded, ballastBulk)+slack, func() box { return m.createHere(t, api.CreateRequest{Template: "alike"}) })
		extra := extraLayer()[0]
		b.expect("md5sum -cs /bulk.md5 && md5sum </"+extra.Header.Name, fmt.Sprintf("%x  -", md5.Sum([]byte(extra.Body))))
	})
}

func TestLazyStartsOfWhatRelease1Stored(t *testing.T) {
	f := newLazyFleet(t)
	f.config = strings.Replace(smallSandboxes, "128MiB", "192MiB", 1) // release 1 leaves a workload less
	old := f.joinRelease1(t)
	old.bakeBallast(t)
	b := old.createHere(t, ofBallast)
	b.sh("churn")
	b.startKeeper("kept")
	b.pause(stored)
	old.leave()

	m := f.join(t)
	f.throttle(t, briskly)
	b = m.resumeHere(t, b).wantFetching()
	f.lift()
	b.verify()
	b.expect(askKeeper, "kept")
	m.createHere(t, ofBallast).verify()
}
