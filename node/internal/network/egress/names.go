package egress

import (
	"context"
	"crypto/sha256"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
)

// standIns is reserved, so it hides no real host, and is wide enough that a guest's
// names do not collide.
var standIns = netip.MustParsePrefix("240.0.0.0/5")

// standIn is the same on every node. Snapshots remember it, so it never changes.
func standIn(name string) netip.Addr {
	sum := sha256.Sum256([]byte(name))
	return netip.AddrFrom4([4]byte{240 | sum[0]&7, sum[1], sum[2], sum[3]})
}

const (
	maxNames  = 256
	maxClaims = 1024
	savePause = 100 * time.Millisecond
	// saveWait is how long an answer waits for its name to be saved, which a long
	// operation on the sandbox can hold up.
	saveWait = time.Second
)

// names leads from the addresses that a guest was given back to names. A stand-in of
// a name that a rule spells out needs no memory. One that came through a wildcard does,
// so the latest are saved with the sandbox.
type names struct {
	life context.Context
	save func([]string) error // may be nil

	mu      sync.Mutex
	spelled map[netip.Addr]string
	given   []givenName           // oldest first
	claims  map[netip.Addr]string // real addresses
	unsaved chan struct{}         // closed once the present names are saved; nil if they are
	saving  bool
}

type givenName struct {
	name string
	addr netip.Addr
}

func newNames(life context.Context, given []string, save func([]string) error) *names {
	n := &names{life: life, save: save, claims: map[netip.Addr]string{}}
	for _, name := range given {
		n.given = append(n.given, givenName{name, standIn(name)})
	}
	return n
}

// know takes the names that the policy spells out.
func (n *names) know(spelled []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.spelled = map[netip.Addr]string{}
	for _, name := range spelled {
		n.spelled[standIn(name)] = name
	}
}

// give returns a name's stand-in, once that would survive a crash or a fork.
func (n *names) give(name string) netip.Addr {
	entry := givenName{name, standIn(name)}
	n.mu.Lock()
	before := len(n.given)
	n.given = append(slices.DeleteFunc(n.given, func(g givenName) bool { return g == entry }), entry)
	var saved chan struct{}
	if len(n.given) > before && n.save != nil {
		if n.unsaved == nil {
			n.unsaved = make(chan struct{})
		}
		if n.spelled[entry.addr] != name {
			saved = n.unsaved
		}
		if !n.saving {
			n.saving = true
			go n.keepSaving()
		}
	}
	n.given = n.given[max(len(n.given)-maxNames, 0):]
	n.mu.Unlock()
	if saved != nil {
		select {
		case <-saved:
		case <-time.After(saveWait):
		}
	}
	return entry.addr
}

func (n *names) keepSaving() {
	for {
		n.mu.Lock()
		done := n.unsaved
		n.unsaved, n.saving = nil, done != nil
		all := make([]string, len(n.given))
		for i, g := range n.given {
			all[i] = g.name
		}
		n.mu.Unlock()
		if done == nil {
			return
		}
		for n.save(all) != nil && n.life.Err() == nil {
			time.Sleep(saveWait)
		}
		close(done)
		time.Sleep(savePause)
	}
}

// claim notes the name by which the guest came to a real address.
func (n *names) claim(addr netip.Addr, name string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.claims) >= maxClaims {
		clear(n.claims)
	}
	n.claims[addr] = name
}

// destination says what a guest means by an address. A stand-in that is not known
// stays an address, in a range that is closed.
func (l *link) destination(protocol string, to netip.AddrPort) policy.Destination {
	n, addr := l.names, to.Addr().Unmap()
	n.mu.Lock()
	defer n.mu.Unlock()
	d := policy.Destination{Protocol: protocol, Port: to.Port(), Name: n.spelled[addr]}
	for _, g := range n.given {
		if g.addr == addr {
			d.Name = g.name
		}
	}
	if d.Name == "" {
		d.Addr, d.Claim = addr, n.claims[addr]
	}
	return d
}
