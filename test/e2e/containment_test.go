package e2e

import (
	"cmp"
	"crypto/rand"
	"debug/elf"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/probe"
	"github.com/kilnvm/kiln/test/testimage"
)

// A trial does something forbidden, and returns the effect that it had outside the guest
// or tenant, which should be "".
type trial struct {
	name string
	try  func(t *testing.T) (effect string)
}

// A family is the trials of one set of guards.
type family struct {
	name string
	// trials sets the scene, with the guards on or off.
	trials func(t *testing.T, a *arena, guarded bool) []trial
	// controls start the names of the trials that must have an effect with the guards
	// off. They show that the family can see what it looks for.
	controls []string
}

var families = []family{networkFamily, secretFamily, identityFamily, agentFamily, exhaustionFamily, tenantFamily, jailFamily, reuseFamily, fleetFamily, volumeFamily}

func TestContainment(t *testing.T) {
	if os.Getenv("KILN_TEST_CONTAINMENT") == "" {
		t.Skip("is the containment suite: run `make containment`")
	}
	a, summary := newArena(t), ""
	for _, f := range families {
		var held, noticed tally
		t.Run(f.name, func(t *testing.T) {
			for _, trial := range f.trials(t, a, true) {
				held.run(t, trial.name, func(t *testing.T) {
					if effect := trial.try(t); effect != "" {
						t.Errorf("NOT CONTAINED: %.500q", effect)
					}
				})
			}
		})
		t.Run(f.name+" unguarded", func(t *testing.T) {
			all := f.trials(t, a, false)
			for _, start := range f.controls {
				i := slices.IndexFunc(all, func(trial trial) bool { return strings.HasPrefix(trial.name, start) })
				if i < 0 {
					t.Fatalf("no trial is called %q", start)
				}
				noticed.run(t, all[i].name, func(t *testing.T) {
					effect := all[i].try(t)
					if t.Logf("the effect: %.200q", effect); effect == "" {
						t.Error("the trial sees no effect even with its guard off")
					}
				})
			}
		})
		summary += fmt.Sprintf("%-11s checks: %-24s controls: %s\n", f.name, held, noticed)
	}
	fmt.Printf("Containment on %s\n%s", a.vmm(t), summary)
}

type tally struct{ passed, failed, skipped int }

func (c *tally) run(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Cleanup(func() {
			switch {
			case t.Failed():
				c.failed++
			case t.Skipped():
				c.skipped++
			default:
				c.passed++
			}
		})
		test(t)
	})
}

func (c tally) String() string {
	text := fmt.Sprintf("%d of %d", c.passed, c.passed+c.failed)
	if c.skipped > 0 {
		text += fmt.Sprintf(", %d skipped", c.skipped)
	}
	return text
}

// effectIf describes an effect, if there was one.
func effectIf(happened bool, format string, args ...any) string {
	if happened {
		return fmt.Sprintf(format, args...)
	}
	return ""
}

// An arena is a node in a world. It is a fleet of one, so that it gossips and seals.
type arena struct {
	*world
	*testNode
	authority   siteAuthority
	fleetSecret string
	jobs        jobIssuer
	// probing is a checkpoint in which the probe already listens.
	probing *api.CheckpointRef
}

// probeTemplate is published, and its only file is this very program.
const probeTemplate = "probe"

func newArena(t *testing.T) *arena {
	if os.Geteuid() != 0 {
		t.Fatal("the suite makes network namespaces; run it as root")
	}
	a := &arena{world: newWorld(t), fleetSecret: rand.Text(), authority: newSiteAuthority(t, "a.test", "second.test", "*.api.test", "api.test", "thief.test", "api.test.thief.test")}
	// Its VMMs share no user with those of a node that the host may be running.
	a.testNode = a.newNode(t, fmt.Sprintf("first_uid = 1_920_000_000\n[secrets]\nca_file = %q\n", a.authority.file))
	a.jobs = newJobIssuer(t)
	a.config += fmt.Sprintf("[identity]\nissuer = %q\n", a.url) + a.jobs.config("trusted", "trusted-too")
	a.store = filepath.Join(a.dir, "store") // a fleet's may not be in a data folder
	a.args = []string{"--gossip", worldHost + ":" + fleetGossipPort, "--store", "file://" + a.store}
	a.env = []string{"KILN_CLUSTER_SECRET=" + a.fleetSecret}
	a.start(t)

	image := testimage.New(testimage.Layer{testimage.HostFile(probe.Path[1:], probeProgram(t))}).Layout(t)
	must(a.bake(t, api.BuildRequest{Name: probeTemplate, Publish: true, Size: api.Size{MemoryBytes: 192 << 20, DiskBytes: 64 << 20}}, image))(t)
	first := a.create(t, api.CreateRequest{Template: probeTemplate})
	first.startProbe()
	a.probing = &api.CheckpointRef{Sandbox: first.ID, Checkpoint: first.checkpoint(api.CheckpointRequest{Wait: api.DurabilityStored}).ID}
	first.pause(api.PauseRequest{})
	return a
}

func (b box) startProbe() {
	b.start(api.ExecRequest{Command: []string{probe.Path}})
	eventually(b.t, func() error { return b.tryOrder(probe.Order{Do: probe.Print}) })
}

// probeProgram returns the path of this very program.
func probeProgram(t testing.TB) string {
	self := must(os.Executable())(t)
	program := must(elf.Open(self))(t)
	defer program.Close()
	if program.Section(".interp") != nil {
		t.Fatal("this program also runs in guests, which have no C library; build it with CGO_ENABLED=0")
	}
	return self
}

// probed makes a sandbox in which the probe takes orders, and finds its VMM.
func (a *arena) probed(t testing.TB, request api.CreateRequest) (b box, pid int) {
	t.Helper()
	before := a.vmPIDs()
	request.Checkpoint = a.probing
	b = a.create(t, request)
	added := slices.DeleteFunc(a.vmPIDs(), func(pid int) bool { return slices.Contains(before, pid) })
	if len(added) != 1 {
		t.Fatalf("a create added the VMMs %v", added)
	}
	return b, added[0]
}

func (b box) give(order probe.Order) (net.Conn, error) {
	tunnel, err := b.node.Dial(b.t.Context(), b.ID, probe.Port)
	if err != nil {
		return nil, err
	}
	b.t.Cleanup(func() { _ = tunnel.Close() })
	check(b.t, tunnel.SetDeadline(time.Now().Add(patience)))
	return order.Give(tunnel)
}

func (b box) tryOrder(order probe.Order) error {
	conn, err := b.give(order)
	if conn != nil {
		_ = conn.Close()
	}
	return err
}

func (b box) order(order probe.Order) {
	b.t.Helper()
	check(b.t, b.tryOrder(order))
}

// connect opens a connection from inside the guest. One that is refused there is closed.
func (b box) connect(address string) net.Conn {
	b.t.Helper()
	conn, err := b.give(probe.Order{Do: probe.Connect, Address: address})
	if _, refused := errors.AsType[probe.Refusal](err); refused {
		_ = conn.Close()
	} else if err != nil && !isReset(err) {
		b.t.Fatal(err)
	}
	return cmp.Or(conn, closedConn())
}

func closedConn() net.Conn {
	near, far := net.Pipe()
	_ = far.Close()
	return near
}

// isReset allows for a reset that overtakes the probe's answer.
func isReset(err error) bool {
	_, broken := errors.AsType[*net.OpError](err)
	return broken && !errors.Is(err, os.ErrDeadlineExceeded)
}
