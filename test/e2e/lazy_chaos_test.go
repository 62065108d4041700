package e2e

import (
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"
)

// Each seed creates a sandbox on an empty node, and resumes it on another. Both times the guest
// writes and reads while its bytes arrive, the node is killed, and the store is taken down. The guest
// has checksums of all its memory but its kernel's, its agent's, and what the check itself needs.
func TestLazyStartsKeepEveryByte(t *testing.T) {
	f, _ := newBallastFleet(t, "all")
	for seed := range rounds[uint64](1, 12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			f.throttle(t, briskly)
			first := f.join(t)
			b := first.createHere(t, ofBallast)
			f.harass(random, first, b)
			b.pause(stored)
			first.leave()

			f.throttle(t, briskly)
			second := f.join(t)
			b = second.resumeHere(t, b)
			f.harass(random, second, b)
			b.delete()
			f.awaitObjects(t, second.pinPrefix(), 0)
			second.wantNoStrays(t)
			second.leave()
		})
	}
}

// harass brings each kind of fault, in a random order and at random times, on a sandbox that is fetching.
func (f lazyFleet) harass(random *rand.Rand, m *member, b box) {
	t := b.t
	wait := func(most time.Duration) { time.Sleep(time.Duration(random.Int64N(int64(most)))) }
	f.throttle(t, slowly)
	wantRight := b.startVerifying("churn")
	b.wantFetching()
	for _, fault := range random.Perm(rounds(3, 6)) {
		kill, outage := fault%3 != 0, fault%3 != 1
		wait(time.Second)
		t.Logf("kill the node: %t; take the store down: %t; with %+v", kill, outage, b.get().Fetching)
		if outage {
			f.proxy.Down()
		}
		if kill {
			m.stop(syscall.SIGKILL)
			wait(time.Second)
			m.start(t)
		}
		if outage {
			wait(2 * time.Second)
			f.proxy.Up()
		}
	}
	f.lift()
	wantRight()
	b.awaitFetched()
	// What arrived late must not have replaced what the guest wrote.
	b.verify()
	t.Log(b.sh("grep -E '^(MemTotal|MemAvailable|Shmem):' /proc/meminfo"))
	b.expect("awk '/^MemAvailable/ { print $2 < 24 * 1024 }' /proc/meminfo", "1")
}
