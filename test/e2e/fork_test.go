package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestFork(t *testing.T) {
	n := shared(t)
	parent := n.create(t, api.CreateRequest{Env: map[string]string{"V": "inherited"}})
	parent.startKeeper("parent")
	parent.sh("echo parent >/file")
	children := parent.fork(rounds(2, 20))
	for i, child := range children {
		equal(t, "the parent", child.Parent, parent.ID)
		child.expect(askKeeper+"; cat /file; hostname; echo $V", "parent\nparent\n"+child.ID+"\ninherited")
		child.sh(fmt.Sprintf("echo child%d >/file; %s", i, tellKeeper(fmt.Sprint("child", i))))
	}
	parent.expect(askKeeper+"; cat /file; hostname", "parent\nparent\n"+parent.ID)

	parent.pause(api.PauseRequest{})
	ofPaused := parent.fork(1)[0]
	equal(t, "the state of a forked pause", parent.get().State, api.StatePaused)
	parent.delete()
	ofPaused.expect(askKeeper, "parent")
	children[1].cycle()
	for i, child := range children {
		child.expect("echo 3 >/proc/sys/vm/drop_caches; cat /file; "+askKeeper, fmt.Sprintf("child%d\nchild%[1]d", i))
	}
}

func TestClonesDrawTheirOwnRandomNumbers(t *testing.T) {
	testenv.Slow(t)
	n := withBase(t)
	count := rounds(2, 5)
	var boxes []box
	for range count {
		boxes = append(boxes, n.create(t, api.CreateRequest{Template: "base"}))
	}
	seen := map[string]bool{}
	for _, b := range append(boxes, boxes[0].fork(count)...) {
		values := strings.Fields(b.sh(`od -An -N8 -tx8 /dev/urandom; cat /proc/sys/kernel/random/boot_id; python -SEc 'import _random; print(_random.Random().random())'`))
		equal(t, "the number of values", len(values), 3)
		for _, value := range values {
			if seen[value] {
				t.Errorf("two sandboxes drew %s", value)
			}
			seen[value] = true
		}
	}
}

func TestCheckpoints(t *testing.T) {
	n, ctx := shared(t), t.Context()
	b := n.create(t, api.CreateRequest{})
	const both = askKeeper + "; cat /file"
	become := func(word string) { b.sh(tellKeeper(word) + "; echo " + word + " >/file") }
	rollback := func(to string) error { return failure(n.Rollback(ctx, b.ID, api.RollbackRequest{Checkpoint: to})) }
	b.startKeeper("")
	become("one")
	one := b.checkpoint(api.CheckpointRequest{Name: "one"})
	become("two")
	b.pause(api.PauseRequest{})
	b.checkpoint(api.CheckpointRequest{})
	wantError(t, failure(n.CreateCheckpoint(ctx, b.ID, api.CheckpointRequest{Name: "one"})), api.CodeAlreadyExists)

	check(t, rollback("one"))
	b.expect(both+"; hostname", "one\none\n"+b.ID)
	become("three")
	wantError(t, rollback("absent"), api.CodeCheckpointNotFound)
	b.expect(both, "three\nthree")
	check(t, rollback(api.LatestCheckpoint))
	b.expect(both, "two\ntwo")

	ref := &api.CheckpointRef{Sandbox: b.ID, Checkpoint: one.ID}
	copied := n.create(t, api.CreateRequest{Checkpoint: ref})
	must(n.BuildTemplate(ctx, api.BuildRequest{Name: "from-checkpoint", Checkpoint: ref}, nil, func(string) {}))(t)
	check(t, n.DeleteCheckpoint(ctx, b.ID, "one"))
	equal(t, "the checkpoints left", len(must(n.ListCheckpoints(ctx, b.ID))(t)), 1)
	b.delete()
	copied.expect(both+"; hostname", "one\none\n"+copied.ID)
	n.create(t, api.CreateRequest{Template: "from-checkpoint"}).expect(both, "one\none")
}

// The guest keeps rewriting blocks of memory, each with a checksum beside it. A page
// that any capture missed would no longer match.
const churn = `cd /dev/shm; while :; do
	block=b$((RANDOM % 24))
	flock lock sh -c "head -c 131072 /dev/urandom | tee $block | md5sum >$block.sum"
	echo >>/run/writes; sleep 0.05
done`

const verifyChurn = `cd /dev/shm; start=$(wc -l </run/writes)
until [ $(wc -l </run/writes) -ge $((start + 3)) ]; do sleep 0.1; done
flock lock sh -c 'for sum in *.sum; do read -r want _ <$sum; echo "$want  ${sum%.sum}"; done | md5sum -c -s' && echo whole`

func TestChangingMemoryStaysRightThroughGenerations(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	b := n.create(t, api.CreateRequest{})
	// Not every busybox has flock, and a folder makes a lock too.
	b.sh(`touch /run/writes; printf '#!/bin/sh\nl=$1; shift; until mkdir $l 2>/dev/null; do sleep 0.02; done; "$@"; s=$?; rmdir $l; exit $s' >/bin/flock.sh
		chmod +x /bin/flock.sh; ln -sf flock.sh /bin/flock`)
	b.start(api.ExecRequest{Shell: strings.ReplaceAll(churn, "flock", "/bin/flock")})
	verify := strings.ReplaceAll(verifyChurn, "flock", "/bin/flock")
	for generation := range rounds(3, 20) {
		checkpoint := b.checkpoint(api.CheckpointRequest{})
		child := b.fork(1)[0]
		if generation%3 == 2 {
			child.delete()
			child = n.create(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: checkpoint.ID}})
		}
		b.delete()
		b = child
		b.cycle()
		b.expect(verify, "whole")
	}
	// The check can fail.
	b.expect("cd /dev/shm; echo 1 >bad; echo 2 | md5sum >bad.sum; ("+verify+") || echo damaged", "damaged")
}
