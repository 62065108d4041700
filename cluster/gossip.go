package cluster

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/hashicorp/memberlist"
)

// gossipConfig returns memberlist's settings.
func (c *Cluster) gossipConfig() (*memberlist.Config, error) {
	bind, advertised, err := c.config.addresses()
	if err != nil {
		return nil, err
	}
	m, d := memberlist.DefaultLANConfig(), delegate{c}
	m.Name, m.Keyring = c.config.ID, c.ring
	m.BindAddr, m.BindPort = bind.Addr().String(), int(bind.Port())
	if !advertised.Addr().IsValid() && bind.Addr().IsUnspecified() {
		advertised = netip.AddrPortFrom(sourceTowards(c.config.Join), bind.Port())
	}
	if advertised.Addr().IsValid() {
		m.AdvertiseAddr, m.AdvertisePort = advertised.Addr().String(), int(advertised.Port())
	}
	m.Delegate, m.Events, m.Conflict, m.Ping, m.Logger = d, d, d, d, log.New(d, "", 0)
	// Cards change far more often than memberlist's defaults expect.
	m.GossipInterval, m.RetransmitMult = 100*time.Millisecond, retransmits
	// LZW gains little on cards, and costs more than all else that a packet needs.
	m.EnableCompression = false
	m.DeadNodeReclaimTime = time.Nanosecond // a host may come back at another address
	return m, nil
}

// retransmits is how often a node relays a message, for each digit of the fleet's size.
const retransmits = 4

// sourceTowards returns this host's address on the way to the first seed that is an IP
// address, or none. It sends nothing.
func sourceTowards(seeds []string) netip.Addr {
	for _, seed := range seeds {
		host, port, _ := splitAddress(seed, defaultPort)
		ip, err := netip.ParseAddr(host)
		if err != nil {
			continue
		}
		if conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, port))); err == nil {
			_ = conn.Close()
			return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
		}
	}
	return netip.Addr{}
}

// A delegate takes memberlist's calls. Many come under its lock, so none calls it back.
type delegate struct{ c *Cluster }

func (d delegate) NodeMeta(int) []byte { return *d.c.published.Load() }

func (d delegate) NotifyJoin(n *memberlist.Node) {
	d.c.log.Debug("a node has joined", "member", n.Name, "address", n.Address())
	d.NotifyUpdate(n)
}

func (d delegate) NotifyUpdate(n *memberlist.Node) {
	ip, _ := netip.AddrFromSlice(n.Addr)
	if err := d.c.view.alive(n.Name, netip.AddrPortFrom(ip.Unmap(), n.Port), n.Meta); err != nil {
		d.c.log.Warn("ignoring a node", "member", n.Name, "error", err)
	}
}

func (d delegate) NotifyLeave(n *memberlist.Node) {
	d.c.view.gone(n.Name)
	if m, _ := d.c.view.member(n.Name); m.Liveness == Dead {
		d.c.log.Warn("a node has stopped answering", "member", n.Name, "address", n.Address())
	}
}

func (d delegate) NotifyConflict(known, other *memberlist.Node) {
	d.c.log.Warn("one node id is at two addresses; unless its host has just changed address, a data folder was copied, and the copy must start with an empty one",
		"member", known.Name, "address", known.Address(), "other", other.Address())
}

func (d delegate) NotifyMsg(message []byte) {
	if len(message) == 0 {
		return
	}
	switch kind := message[0]; kind {
	case kindQuestion, kindAnswer:
		if n, ok := decodeCardMessage(message[1:]); ok {
			d.c.receive(kind, n)
		}
	case kindRoster:
		for id, r := range d.merge(message[1:]) {
			d.c.broadcastRemoval(id, r)
		}
	case kindMissed:
		trySend(d.c.missed, struct{}{})
	}
}

// AckPayload tells whoever probes this node the stamp of its card, once gossip has had time to spread that.
func (d delegate) AckPayload() []byte {
	own, _ := decodeCard(*d.c.published.Load())
	if time.Since(time.UnixMicro(own.stamp)) < time.Second {
		return nil
	}
	return binary.AppendVarint(nil, own.stamp)
}

// NotifyPingComplete asks for a card that was lost. A node ignores a suspicion that is of an older
// card, so it would be given up though it answers.
func (d delegate) NotifyPingComplete(n *memberlist.Node, _ time.Duration, payload []byte) {
	stamp, _ := binary.Varint(payload)
	if known, err := decodeCard(n.Meta); err == nil && known.stamp < stamp {
		d.c.send(n.Name, []byte{kindMissed})
	}
}

func (d delegate) GetBroadcasts(overhead, limit int) [][]byte {
	return d.c.removals.GetBroadcasts(overhead, limit)
}

func (d delegate) LocalState(bool) []byte {
	r, _ := d.c.view.roster(false)
	content, _ := json.Marshal(r)
	return content
}

func (d delegate) MergeRemoteState(content []byte, _ bool) { d.merge(content) }

func (d delegate) merge(content []byte) map[string]removal {
	var r roster
	if json.Unmarshal(content, &r) != nil {
		return nil
	}
	return d.c.view.merge(r)
}

// Write takes memberlist's log. Any stranger's packet makes a line, so it is all detail.
func (d delegate) Write(line []byte) (int, error) {
	d.c.log.Debug(strings.TrimSpace(string(line)))
	return len(line), nil
}

func (c *Cluster) broadcastRemoval(id string, r removal) {
	content, _ := json.Marshal(roster{Format: format, Removed: map[string]removal{id: r}})
	c.removals.QueueBroadcast(broadcast(append([]byte{kindRoster}, content...)))
}

type broadcast []byte

func (b broadcast) Message() []byte                     { return b }
func (broadcast) Invalidates(memberlist.Broadcast) bool { return false }
func (broadcast) Finished()                             {}

// addresses reads Gossip and Advertise. advertised is invalid if there is none.
func (c Config) addresses() (bind, advertised netip.AddrPort, err error) {
	parse := func(what, address string, port uint16) (netip.AddrPort, error) {
		host, port, err := splitAddress(address, port)
		if host == "" {
			host = "0.0.0.0"
		}
		ip, notIP := netip.ParseAddr(host)
		if err != nil || notIP != nil {
			return netip.AddrPort{}, fmt.Errorf(`%s: %.80q is not an IP address; write one like "192.0.2.10:7946"`, what, address)
		}
		return netip.AddrPortFrom(ip, port), nil
	}
	if bind, err = parse("gossip", c.Gossip, defaultPort); err != nil || c.Advertise == "" {
		return bind, advertised, err
	}
	if advertised, err = parse("advertise", c.Advertise, bind.Port()); err == nil && advertised.Addr().IsUnspecified() {
		err = fmt.Errorf("advertise: %q names no host; write the address at which other nodes reach this one", c.Advertise)
	}
	return bind, advertised, err
}
