package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/retry"
)

const (
	defaultPort = 7946
	// knocks is how many addresses a node that is alone tries in one round, and about how
	// many a whole fleet does.
	knocks = 4
)

// splitAddress reads HOST or HOST:PORT.
func splitAddress(address string, port uint16) (string, uint16, error) {
	host, digits, err := net.SplitHostPort(address)
	if err != nil {
		host, digits = strings.Trim(address, "[]"), strconv.Itoa(int(port))
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	if _, notIP := netip.ParseAddr(host); err != nil || address == "" || notIP != nil && strings.ContainsAny(host, ":/ ,") {
		return "", 0, fmt.Errorf(`%.80q is not an address; write one like "192.0.2.10:7946"`, address)
	}
	return host, uint16(number), nil
}

// seeds resolves Config.Join anew, since a name may come to stand for other nodes.
func (c *Cluster) seeds(ctx context.Context) (seeds []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for _, address := range c.config.Join {
		host, port, _ := splitAddress(address, defaultPort)
		ips, failure := c.resolver.LookupNetIP(ctx, "ip", host)
		err = errors.Join(err, failure)
		for _, ip := range ips {
			seeds = append(seeds, netip.AddrPortFrom(ip.Unmap(), port).String())
		}
	}
	return seeds, err
}

// joinAny tries some of the seeds and lost members at once, and returns when one lets this
// node in or all have failed. memberlist never looks for those that it has given up.
func (c *Cluster) joinAny(ctx context.Context) error {
	addresses, err := c.seeds(ctx)
	living := map[string]bool{}
	for _, m := range c.view.members() {
		addresses = append(addresses, m.Address)
		living[m.Address] = living[m.Address] || m.Liveness == Alive
	}
	slices.Sort(addresses)
	addresses = slices.DeleteFunc(slices.Compact(addresses), func(address string) bool { return living[address] })
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	addresses = addresses[:min(len(addresses), knocks)]

	results := make(chan error, len(addresses))
	for _, address := range addresses {
		// Join cannot be cancelled. It ends by itself, within memberlist's TCP timeout.
		go func() {
			_, err := c.list.Join([]string{address})
			results <- err
		}()
	}
	for range addresses {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case failure := <-results:
			if failure == nil {
				return nil
			}
			err = errors.Join(err, failure)
		}
	}
	return err
}

// rejoin heals partitions, and gathers a fleet whose nodes all restarted. It closes
// tried after its first round.
func (c *Cluster) rejoin(ctx context.Context, tried chan<- struct{}) {
	var warned time.Time
	for round := 0; ; round++ {
		if rand.IntN(max(c.list.NumMembers(), 1)) < knocks {
			err := c.joinAny(ctx)
			if err != nil && ctx.Err() == nil && c.list.NumMembers() == 1 && time.Since(warned) > 5*time.Minute {
				warned = time.Now()
				c.log.Warn("no other node of the fleet answers; this one serves alone and keeps trying. Check the addresses, and that all have the same secret",
					"error", strings.Join(strings.Fields(err.Error()), " "))
			}
		}
		if round == 0 {
			close(tried)
		}
		if retry.Sleep(ctx, c.timing.rejoin/2+rand.N(c.timing.rejoin)) != nil {
			return
		}
	}
}

// loadRoster reads the members that an earlier run knew. They are Dead until heard from.
func (c *Cluster) loadRoster() {
	content, err := os.ReadFile(c.config.RosterFile)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	var r roster
	if err == nil {
		err = json.Unmarshal(content, &r)
	}
	if err != nil {
		c.log.Warn("cannot read the list of the fleet's members; joining without it", "file", c.config.RosterFile, "error", err)
		return
	}
	c.view.merge(r)
}

// keepRosterSaved saves the roster after each change, at most once a second, and when ctx ends.
func (c *Cluster) keepRosterSaved(ctx context.Context) {
	for saved := -1; ; {
		last := ctx.Err() != nil
		if c.view.currentEdition() != saved {
			var r roster
			r, saved = c.view.roster(true)
			content, _ := json.Marshal(r)
			if err := durable.WriteFile(c.config.RosterFile, content, 0o600); err != nil {
				c.log.Warn("cannot save the list of the fleet's members", "error", err)
			}
		}
		if last {
			return
		}
		_ = retry.Sleep(ctx, time.Second)
	}
}
