package cluster

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"
)

var (
	// ErrUnknown means that the fleet has no member with some id.
	ErrUnknown = errors.New("the fleet has no such node")
	// ErrAlive means that a member cannot be removed, since it still gossips.
	ErrAlive = errors.New("the node is alive; stop it first")
)

// A view is what one node knows of all. Unlike memberlist, it keeps those that have
// gone. It does no input or output, so that a model of a fleet can use it.
type view struct {
	now func() time.Time

	mu      sync.Mutex
	byID    map[string]*entry
	all     []*entry // in an order that placement shuffles
	removed map[string]removal
	changed chan struct{}
	edition int // rises when the roster should be saved
}

type entry struct {
	Member
	card card
	wire []byte // the card
	// What this node has placed there, and the figures may not show.
	sending, sent amount
	refused       bool      // the last sandbox that it was offered
	unanswered    time.Time // when it was first asked, since its last new card
}

// A removal forgets a member, unless it has been heard of since.
type removal struct {
	Stamp int64     `json:"stamp"` // of the member's last card
	At    time.Time `json:"at"`
}

// keepRemovals is how long a node may be away without bringing removed members back.
const keepRemovals = 30 * 24 * time.Hour

func newView(now func() time.Time) *view {
	return &view{now: now, byID: map[string]*entry{}, removed: map[string]removal{}, changed: make(chan struct{})}
}

// alive takes a card that memberlist vouches for as the latest that was gossiped.
func (v *view) alive(id string, address netip.AddrPort, wire []byte) error {
	c, err := decodeCard(wire)
	if err != nil {
		return err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.removed, id)
	e := v.entry(id)
	if c.run == e.card.run && c.stamp <= e.card.stamp && e.wire != nil {
		c, wire = e.card, e.wire // an answer has overtaken it
	}
	v.set(e, address, c, wire)
	if c.leaving != 0 {
		v.setLiveness(e, Left)
	} else {
		v.setLiveness(e, Alive)
	}
	return nil
}

// answered takes a card that came straight from its member.
func (v *view) answered(id string, wire []byte) {
	c, err := decodeCard(wire)
	v.mu.Lock()
	defer v.mu.Unlock()
	if e := v.byID[id]; err == nil && e != nil && c.run == e.card.run && c.stamp > e.card.stamp {
		address, _ := netip.ParseAddrPort(e.Address)
		v.set(e, address, c, wire)
	}
}

// gone notes that memberlist has given a member up.
func (v *view) gone(id string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	e := v.byID[id]
	if e == nil {
		return
	}
	if e.Liveness == Alive {
		v.setLiveness(e, Dead)
	}
	v.dropIfRemoved(id)
}

func (v *view) entry(id string) *entry {
	e := v.byID[id]
	if e == nil {
		e = &entry{Member: Member{ID: id}}
		v.byID[id], v.all = e, append(v.all, e)
	}
	return e
}

func (v *view) set(e *entry, address netip.AddrPort, c card, wire []byte) {
	if e.State != c.state || e.card.formats != c.formats || e.Address != address.String() {
		v.signal()
	}
	if c.run != e.card.run || c.stamp != e.card.stamp {
		e.Measured = time.UnixMicro(min(c.stamp, v.now().UnixMicro()))
		e.sent, e.refused, e.unanswered = amount{}, false, time.Time{}
	}
	e.card, e.wire = c, slices.Clone(wire)
	e.Address, e.PeerAddress = address.String(), netip.AddrPortFrom(address.Addr(), uint16(c.peerPort)).String()
	e.Version, e.Labels, e.Platform, e.Secrets = c.version, c.labels, c.platform, splitFingerprints(c.secrets)
	e.Formats, e.restorable = int(c.formats), c.restorable
	e.State, e.Capacity, e.Sandboxes, e.warm = c.state, c.capacity, int(c.sandboxes), c.warm
}

func (v *view) setLiveness(e *entry, liveness Liveness) {
	if e.Liveness != liveness {
		e.Liveness, e.Since = liveness, v.now()
		v.signal()
	}
}

func (v *view) signal() {
	v.edition++
	close(v.changed)
	v.changed = make(chan struct{})
}

func (v *view) announce() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.signal()
}

func (v *view) member(id string) (Member, bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if e := v.byID[id]; e != nil {
		return e.Member, true
	}
	return Member{}, false
}

func (v *view) members() []Member {
	v.mu.Lock()
	members := make([]Member, len(v.all))
	for i, e := range v.all {
		members[i] = e.Member
	}
	v.mu.Unlock()
	slices.SortFunc(members, func(a, b Member) int { return strings.Compare(a.ID, b.ID) })
	return members
}

func (v *view) remove(id string) (removal, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	e := v.byID[id]
	switch {
	case e == nil:
		return removal{}, ErrUnknown
	case e.Liveness == Alive:
		return removal{}, ErrAlive
	}
	// Another node may have had a later card, but none from after now.
	r := removal{Stamp: max(e.card.stamp, v.now().UnixMicro()), At: v.now()}
	v.removed[id] = r
	v.dropIfRemoved(id)
	return r, nil
}

func (v *view) dropIfRemoved(id string) {
	r, removed := v.removed[id]
	if e := v.byID[id]; removed && e != nil && e.Liveness != Alive && e.card.stamp <= r.Stamp {
		delete(v.byID, id)
		v.all = slices.DeleteFunc(v.all, func(other *entry) bool { return other == e })
		v.signal()
	}
}

// A roster is what memberlist does not keep. Nodes exchange theirs, and each saves its own.
type roster struct {
	Format  int                `json:"format"`
	Members []record           `json:"members,omitempty"`
	Removed map[string]removal `json:"removed,omitempty"`
}

type record struct {
	ID      string         `json:"id"`
	Address netip.AddrPort `json:"address"`
	Card    []byte         `json:"card"`
}

// roster lists the members that have gone, and the living too if asked.
func (v *view) roster(living bool) (r roster, edition int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	maps.DeleteFunc(v.removed, func(_ string, r removal) bool { return v.now().Sub(r.At) > keepRemovals })
	r = roster{Format: format, Removed: maps.Clone(v.removed)}
	for _, e := range v.all {
		if living || e.Liveness != Alive {
			address, _ := netip.ParseAddrPort(e.Address)
			r.Members = append(r.Members, record{e.ID, address, e.wire})
		}
	}
	return r, v.edition
}

// merge adds what a roster has and the view lacks, and returns the removals that were
// news. It calls nobody alive: that is for memberlist to say.
func (v *view) merge(r roster) (news map[string]removal) {
	if r.Format != format {
		return nil
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	news = map[string]removal{}
	for id, removal := range r.Removed {
		e := v.byID[id]
		if removal.Stamp > v.removed[id].Stamp && v.now().Sub(removal.At) <= keepRemovals && (e == nil || e.card.stamp <= removal.Stamp) {
			v.removed[id], news[id] = removal, removal
			v.edition++
			v.dropIfRemoved(id)
		}
	}
	for _, m := range r.Members {
		c, err := decodeCard(m.Card)
		if err != nil || !validID.MatchString(m.ID) || !m.Address.IsValid() || c.stamp <= v.removed[m.ID].Stamp {
			continue
		}
		if e := v.entry(m.ID); e.Liveness != Alive && c.stamp > e.card.stamp {
			v.set(e, m.Address, c, m.Card)
			if c.leaving != 0 {
				v.setLiveness(e, Left)
			} else {
				v.setLiveness(e, Dead)
			}
		}
	}
	return news
}

func (v *view) currentEdition() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.edition
}

func (v *view) size() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return len(v.all)
}
