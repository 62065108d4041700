package sim

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// A plan is all that a seed does to its world. It is drawn before the world exists, so a
// seed has the same operations and faults however the nodes' goroutines take turns.
type plan struct {
	shape
	pools bool
	// uncached has most files be out of the page cache whenever a node looks.
	uncached bool
	steps    []step
}

// places is how many sandboxes a plan works on at a time.
const places = 3

// A step makes its calls at once, strikes meanwhile, and waits for their answers.
type step struct {
	calls []call
	fault fault
	// rest is the time until the next step.
	rest time.Duration
	// audit heals the world first, and checks it against the model.
	audit bool
}

type operation string

const (
	opCreate           operation = "create"
	opWrite            operation = "write"
	opRead             operation = "read"
	opPause            operation = "pause"
	opResume           operation = "resume"
	opRace             operation = "resume on every node"
	opCheckpoint       operation = "checkpoint"
	opRollback         operation = "roll back"
	opDeleteCheckpoint operation = "delete a checkpoint"
	opFork             operation = "fork"
	opClone            operation = "create from a checkpoint"
	opUpdate           operation = "update"
	opRotate           operation = "rotate the token"
	opDelete           operation = "delete"
	opDrain            operation = "drain"
)

type call struct {
	operation
	// place has the sandbox, and into gets the one that a fork or a checkpoint gives.
	place, into int
	// via is the host that is called, or the next that is up. pinned has it answer for itself.
	via    int
	pinned bool
	// serial is unique in the plan, and so makes all values different.
	serial int
	// choice picks a checkpoint, or what to update.
	choice int

	// rival is a pause or a resume that the next host gets meanwhile, after rivalDelay.
	rival      operation
	rivalDelay time.Duration

	local, boot, recovers, wakes bool
	// bulky is where a write also puts a large file, and thorough has a read check all that the guest has.
	bulky    string
	thorough bool
	// onward has a pause be followed by a resume on the next host, which must fetch it.
	onward bool
}

// sleeps is for a create.
func (c call) sleeps() bool { return c.operation == opCreate && c.choice%2 == 0 }

func (c call) String() string {
	text := string(c.operation)
	for _, option := range []struct {
		set  bool
		text string
	}{{c.local, "local"}, {c.boot, "without memory"}, {c.recovers, "recovers"}, {c.wakes, "wakes"}, {c.sleeps(), "sleeps"}, {c.pinned, "pinned"}, {c.bulky != "", "and " + c.bulky}, {c.thorough, "thorough"}, {c.onward, "onward"}, {c.rival != "", "against a " + string(c.rival)}} {
		if option.set {
			text += ", " + option.text
		}
	}
	return fmt.Sprintf("#%d %s", c.serial, text)
}

type trouble string

const (
	crash       trouble = "crash"
	powerCut    trouble = "power cut"
	restart     trouble = "restart"
	deadVMM     trouble = "dead VMM"
	deadPager   trouble = "dead pager"
	diskFull    trouble = "no room for the database"
	diskShort   trouble = "something else fills the disk"
	memoryShort trouble = "something else takes the memory"
	partition   trouble = "partition from the other nodes"
	brokenLink  trouble = "partition from one node"
	isolation   trouble = "partition from the nodes and the store"
	storeDown   trouble = "store down"
	storeSilent trouble = "store silent"
	storeSlow   trouble = "store slow"
	storeFlaky  trouble = "store loses requests and answers"
	outage      trouble = "store down for all"
)

type fault struct {
	trouble // empty for none
	// It strikes the host that has the sandbox of place, or if there is none, host.
	place, host int
	// atFetch has it strike a host that is fetching under a VM instead, if there is one by then.
	atFetch bool
	// It strikes after so many crash points, or after delay, or when the calls have returned.
	points int
	delay  time.Duration
	lasts  time.Duration
}

type planner struct {
	*rand.Rand
	serial int
	// guess is what each place holds if every call succeeds. It only steers the draw.
	guess [places]struct {
		exists, paused bool
		checkpoints    int
	}
}

func pick[T any](r *rand.Rand, among ...T) T { return among[r.IntN(len(among))] }

func planOf(seed uint64) plan {
	r := &planner{Rand: rand.New(rand.NewPCG(seed, 0))}
	p := plan{shape: pick(r.Rand, lonePrivate, lone, pair, pair, pair, pair, trio, trio), pools: r.IntN(6) == 0}
	p.lazy, p.uncached = r.IntN(4) > 0, r.IntN(2) == 0
	p.cold = p.inFleet() && r.IntN(2) == 0
	faultEvery := pick(r.Rand, 3, 5, 8)
	for i := range 16 + r.IntN(12) {
		s := step{audit: r.IntN(10) == 0, rest: pick(r.Rand, 0, 0, 0, 0, 0, 0, 300*time.Millisecond, 2500*time.Millisecond)}
		free := r.Perm(places)
		for count := pick(r.Rand, 1, 1, 2, 3); count > 0 && len(free) > 0; count-- {
			s.calls = append(s.calls, r.call(p.shape, &free))
		}
		onward := slices.IndexFunc(s.calls, func(c call) bool { return c.onward })
		if i > 1 && (r.IntN(faultEvery) == 0 || onward >= 0 && r.IntN(2) == 0) {
			s.fault = r.fault(p.shape, s.calls[max(onward, 0)].place)
			s.fault.atFetch = p.lazy && r.IntN(3) > 0
			if s.fault.lasts > 2*lease && r.IntN(2) == 0 {
				s.rest = s.fault.lasts - time.Second // for the others to take over
			}
		}
		p.steps = append(p.steps, s)
	}
	return p
}

// call takes the places that it uses out of free.
func (r *planner) call(s shape, free *[]int) call {
	r.serial++
	c := call{place: (*free)[0], via: r.IntN(s.nodes), pinned: s.inFleet() && r.IntN(4) == 0, serial: r.serial, choice: r.IntN(12)}
	*free = (*free)[1:]
	guess := &r.guess[c.place]
	among := []operation{opCheckpoint, opCheckpoint, opUpdate, opUpdate, opRotate, opFork}
	if guess.paused != (r.IntN(10) == 0) {
		among = append(among, opResume, opResume, opResume, opResume, opRace, opRead)
	} else {
		among = append(among, opWrite, opWrite, opWrite, opRead, opPause, opPause, opPause, opPause)
	}
	if guess.checkpoints > 0 {
		among = append(among, opRollback, opRollback, opDeleteCheckpoint, opClone)
	}
	if r.IntN(2) == 0 {
		among = append(among, opDelete)
	} else if s.inFleet() {
		among = append(among, opDrain)
	}
	if c.operation = pick(r.Rand, among...); !guess.exists && r.IntN(6) > 0 {
		c.operation = opCreate
	}
	if contested := []operation{opCheckpoint, opDeleteCheckpoint, opUpdate, opRotate, opFork, opDelete}; slices.Contains(contested, c.operation) && r.IntN(5) == 0 {
		c.rival, c.rivalDelay = opPause, time.Duration(r.Int64N(int64(pick(r.Rand, time.Millisecond, 30*time.Millisecond))))
		if guess.paused = !guess.paused; !guess.paused {
			c.rival = opResume
		}
	}
	switch c.operation {
	case opCreate:
		c.recovers, c.wakes = s.inFleet() && r.IntN(5) < 2, r.IntN(6) == 0
		guess.exists, guess.paused, guess.checkpoints = true, false, 0
	case opWrite:
		if s.lazy && r.IntN(3) == 0 {
			c.bulky = pick(r.Rand, "/bulk", "/dev/shm/bulk")
		}
	case opRead:
		c.thorough = r.IntN(2) == 0
	case opPause:
		c.local, c.boot, guess.paused = s.private || r.IntN(4) == 0, r.IntN(10) == 0, true
		if c.onward = s.lazy && s.inFleet() && !c.local && r.IntN(2) == 0; c.onward {
			guess.paused = false
		}
	case opResume, opRace, opRollback:
		c.boot, guess.paused = r.IntN(8) == 0, false
	case opCheckpoint:
		c.local = s.private || r.IntN(3) == 0
		guess.checkpoints++
	case opDeleteCheckpoint:
		guess.checkpoints--
	case opDelete:
		guess.exists = false
	case opFork, opClone:
		if len(*free) == 0 {
			c.operation = opRead
			break
		}
		c.into, *free = (*free)[0], (*free)[1:]
		into := &r.guess[c.into]
		into.exists, into.paused, into.checkpoints = true, false, 0
	}
	return c
}

func (r *planner) fault(s shape, place int) fault {
	among := []trouble{crash, crash, crash, powerCut, powerCut, powerCut, restart, deadVMM, diskFull, diskShort, memoryShort}
	if !s.private {
		among = append(among, storeDown, storeSilent, storeSlow, storeFlaky, storeFlaky)
	}
	if s.lazy {
		among = append(among, deadPager)
	}
	if s.inFleet() {
		among = append(among, partition, partition, brokenLink, isolation, isolation, isolation, outage)
	}
	f := fault{
		trouble: pick(r.Rand, among...), place: pick(r.Rand, place, place, place, r.IntN(places)), host: r.IntN(s.nodes), delay: time.Second,
		lasts: pick(r.Rand, 50*time.Millisecond, time.Second, 4*time.Second, 20*time.Second, 20*time.Second),
	}
	switch r.IntN(4) {
	case 0:
		f.points = 1 + r.IntN(6)
	case 1:
		f.delay = time.Duration(r.Int64N(int64(pick(r.Rand, 20*time.Millisecond, 150*time.Millisecond))))
	case 2:
		f.delay = 0
	}
	return f
}
