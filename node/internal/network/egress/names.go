package egress

import (
	"crypto/sha256"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/kilnvm/kiln/internal/vmm"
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
	maxNames    = 256
	maxLookedUp = 1024
	// namesFile, in a slot's folder, has a line for each name that the guest was given a
	// stand-in for. It is never flushed: it has to outlast the node, but not the VM.
	namesFile = "names"
)

// names leads from the addresses that a guest was given back to names. A stand-in of
// a name that a rule has in full needs no memory. One that came through a wildcard does,
// so the latest are remembered.
type names struct {
	mu       sync.Mutex
	exact    map[netip.Addr]string
	given    []givenName           // oldest first
	lookedUp map[netip.Addr]string // real addresses
	file     string
	lines    int // in file
}

type givenName struct {
	name string
	addr netip.Addr
}

// load takes the names of a guest's earlier life, and then those that an earlier node has
// noted in dir.
func (n *names) load(earlier []string, dir string) error {
	n.file = filepath.Join(dir, namesFile)
	content, err := os.ReadFile(n.file)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	noted := strings.Fields(string(content))
	n.lines = len(noted)
	for _, name := range slices.Concat(earlier, noted) {
		n.add(name)
	}
	return nil
}

// setExact takes the names that rules have without a wildcard.
func (n *names) setExact(exact []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.exact = map[netip.Addr]string{}
	for _, name := range exact {
		n.exact[standIn(name)] = name
	}
}

// add makes name the latest, and reports whether it is new.
func (n *names) add(name string) bool {
	entry, before := givenName{name, standIn(name)}, len(n.given)
	n.given = append(slices.DeleteFunc(n.given, func(g givenName) bool { return g == entry }), entry)
	isNew := len(n.given) > before
	n.given = n.given[max(len(n.given)-maxNames, 0):]
	return isNew
}

func (n *names) list() (all []string) {
	for _, g := range n.given {
		all = append(all, g.name)
	}
	return all
}

// remember notes that the guest is given a name's stand-in. After an error, only this
// run of the node knows.
func (n *names) remember(name string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.add(name) {
		return nil
	}
	// Each name begins a line, so that it is whole even after a write that was cut short.
	if n.lines++; n.lines <= 2*maxNames {
		file, err := os.OpenFile(n.file, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		if err != nil {
			return err
		}
		_, err = file.WriteString("\n" + name)
		return errors.Join(err, file.Close())
	}
	if err := os.WriteFile(n.file+".new", []byte(strings.Join(n.list(), "\n")), 0o600); err != nil {
		return err
	}
	n.lines = len(n.given)
	return os.Rename(n.file+".new", n.file)
}

// Names returns the names whose stand-ins a slot's guest may have cached, oldest first, or
// nil if the slot is not attached. A VM that starts from a snapshot of that guest needs
// them as Guest.Names.
func (s *Service) Names(slot *vmm.Slot) []string {
	l, ok := s.links.Load(slot)
	if !ok {
		return nil
	}
	n := l.(*link).names
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.list()
}

// noteLookup notes the name by which the guest came to a real address.
func (n *names) noteLookup(addr netip.Addr, name string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.lookedUp) >= maxLookedUp {
		clear(n.lookedUp)
	}
	n.lookedUp[addr] = name
}

// destination says what a guest means by an address. A stand-in that is not known
// stays an address, in a range that is closed.
func (l *link) destination(protocol string, to netip.AddrPort) policy.Destination {
	n, addr := l.names, to.Addr().Unmap()
	n.mu.Lock()
	defer n.mu.Unlock()
	d := policy.Destination{Protocol: protocol, Port: to.Port(), Name: n.exact[addr]}
	for _, g := range n.given {
		if g.addr == addr {
			d.Name = g.name
		}
	}
	if d.Name == "" {
		d.Addr, d.GuestName = addr, n.lookedUp[addr]
	}
	return d
}
