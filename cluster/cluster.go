// Package cluster makes nodes a fleet. They find each other and tell their figures by
// encrypted gossip, call each other over mutual TLS, and choose where a sandbox should
// go. One shared secret is all that they need for it.
//
// All that it says is a hint, which may be old or wrong: only a node can admit a
// sandbox, and only the store can say who owns one.
package cluster

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/seam"
)

// Config describes this node, and says how to find the others.
type Config struct {
	// ID is unique in the fleet: up to 32 small letters and digits.
	ID string
	// Gossip is the IP address to listen on, by UDP and TCP. The port is 7946 unless given.
	Gossip string
	// Advertise is where others reach Gossip. Empty means Gossip itself or, if that names
	// no host, this host's address towards Join, or else its private address.
	Advertise string
	// Join holds addresses or DNS names of some members. It may include this one.
	Join []string
	// Secrets are all accepted, and the first is used. Each has at least 16 characters.
	Secrets []string
	// PeerPort is where, at the advertised host, the caller listens with ServerTLS.
	PeerPort uint16
	// RosterFile, unless empty, keeps the members from one run to the next.
	RosterFile string

	// Formats numbers the set of stored formats that this node reads, from 1 to 127.
	Formats int

	Version  string
	Labels   map[string]string
	Platform api.Platform

	// Log may be nil.
	Log *slog.Logger
}

var validID = regexp.MustCompile(`^[a-z0-9]{1,32}$`)

// Check reports what is wrong with the addresses and labels, which is all that can be
// known before a node starts.
func (c Config) Check() error {
	if _, _, err := c.addresses(); err != nil {
		return err
	}
	for _, address := range c.Join {
		if host, port, err := splitAddress(address, defaultPort); err != nil || host == "" || port == 0 {
			return fmt.Errorf(`join: %.80q is not a node's address; write one like "192.0.2.10" or "kiln.example.com:7946"`, address)
		}
	}
	return checkLabels(c.Labels)
}

// A Cluster is this node's part in a fleet. It is safe for concurrent use.
type Cluster struct {
	config   Config
	log      *slog.Logger
	timing   timing
	resolver *net.Resolver
	dial     func(ctx context.Context, network, address string) (net.Conn, error)
	list     *memberlist.Memberlist
	view     *view
	removals *memberlist.TransmitLimitedQueue

	rotating sync.Mutex // orders changes of ring and keys
	ring     *memberlist.Keyring
	keys     atomic.Pointer[keyset]

	measuring sync.Mutex // guards status and own
	status    func() Status
	own       card
	published atomic.Pointer[[]byte]
	refresh   chan struct{}
	missed    chan struct{} // some node lacks what is published

	asked     chan cardMessage
	questions sync.Map // by serial, a chan string for the ids of those that answer

	stop    context.CancelFunc
	workers sync.WaitGroup
	closing sync.Once
}

// timing holds the intervals that tests change.
type timing struct{ measure, rejoin, patience time.Duration }

// firstJoin is how long Open waits to be let in.
const firstJoin = 3 * time.Second

// Open starts to gossip. It waits a moment to join the others, and if none answers goes
// on alone and keeps trying. ctx bounds only that wait.
func Open(ctx context.Context, config Config) (*Cluster, error) {
	return open(ctx, config, func(*Cluster, *memberlist.Config) {})
}

func open(ctx context.Context, config Config, adjust func(*Cluster, *memberlist.Config)) (*Cluster, error) {
	c, err := newCluster(config)
	if err != nil {
		return nil, err
	}
	settings, err := c.gossipConfig()
	if err != nil {
		return nil, err
	}
	settings.Transport, c.dial = seam.Or(ctx, settings.Transport), seam.Or(ctx, c.dial)
	adjust(c, settings)
	if config.RosterFile != "" {
		c.loadRoster()
	}
	if c.list, err = memberlist.Create(settings); err != nil {
		return nil, fmt.Errorf("gossip on %s: %w; give a free port at one of this host's addresses", config.Gossip, err)
	}
	var running context.Context
	running, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	tried := make(chan struct{})
	c.workers.Go(func() { c.publish(running) })
	c.workers.Go(func() { c.answer(running) })
	c.workers.Go(func() { c.rejoin(running, tried) })
	if config.RosterFile != "" {
		c.workers.Go(func() { c.keepRosterSaved(running) })
	}
	select {
	case <-tried:
	case <-ctx.Done():
	case <-time.After(firstJoin):
	}
	return c, nil
}

// newCluster makes all that needs no network.
func newCluster(config Config) (*Cluster, error) {
	if !validID.MatchString(config.ID) {
		return nil, fmt.Errorf("%.40q is not a node's id, which has up to 32 small letters and digits", config.ID)
	}
	if err := config.Check(); err != nil {
		return nil, err
	}
	c := &Cluster{
		config: config, log: cmp.Or(config.Log, slog.New(slog.DiscardHandler)), resolver: net.DefaultResolver, dial: new(net.Dialer).DialContext, view: newView(time.Now),
		timing: timing{measure: time.Second, rejoin: 2 * time.Second, patience: patience},
		status: func() Status { return Status{State: Starting} }, refresh: make(chan struct{}, 1), missed: make(chan struct{}, 1), asked: make(chan cardMessage, 1024),
		own: card{run: int64(rand.Uint32()), peerPort: int64(config.PeerPort), formats: int64(config.Formats), version: config.Version, labels: maps.Clone(config.Labels), platform: config.Platform},
	}
	c.removals = &memberlist.TransmitLimitedQueue{RetransmitMult: retransmits, NumNodes: c.view.size}
	keys, err := c.newKeyset(config.Secrets)
	if err != nil {
		return nil, err
	}
	c.keys.Store(keys)
	gossipKeys := derive(config.Secrets, "gossip")
	if c.ring, err = memberlist.NewKeyring(gossipKeys, gossipKeys[0]); err != nil {
		return nil, err
	}
	c.published.Store(new(c.measure()))
	return c, nil
}

// ID returns this node's id.
func (c *Cluster) ID() string { return c.config.ID }

// Members lists the fleet in the order of ids: this node, the living, and those that have
// left or died and have not been removed.
func (c *Cluster) Members() []Member { return c.view.members() }

// Member returns one of Members.
func (c *Cluster) Member(id string) (Member, bool) { return c.view.member(id) }

// Changes returns a channel that is closed when next a member comes or goes or changes
// its state, or this node's secrets change. Take it before looking at what may change.
func (c *Cluster) Changes() <-chan struct{} {
	c.view.mu.Lock()
	defer c.view.mu.Unlock()
	return c.view.changed
}

// Remove has the whole fleet forget a member that has left or died, or fails with
// ErrAlive or ErrUnknown. It bars nobody: a node that has the secret can join again.
func (c *Cluster) Remove(id string) error {
	r, err := c.view.remove(id)
	if err == nil {
		c.broadcastRemoval(id, r)
	}
	return err
}

// Removed reports whether a node was removed in the last 30 days, and has not come back.
func (c *Cluster) Removed(id string) bool {
	c.view.mu.Lock()
	defer c.view.mu.Unlock()
	_, removed := c.view.removed[id]
	return removed && c.view.byID[id] == nil
}

// Close tells the others that this node is leaving, and stops. Its status is not asked
// for again.
func (c *Cluster) Close() (err error) {
	c.closing.Do(func() {
		c.stop()
		c.workers.Wait()
		c.measuring.Lock()
		last := c.status()
		c.status, c.own.leaving = func() Status { return last }, 1
		c.measuring.Unlock()
		// memberlist does not tell its users whether a member left or died, so the card does.
		c.broadcastCard(c.measure())
		_ = c.list.Leave(time.Second) // those that miss it find out by probing
		err = c.list.Shutdown()
		c.keys.Load().transport.CloseIdleConnections()
	})
	return err
}
