package upstream

import (
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/internal/fair"
)

const (
	longestTTL = time.Minute
	// cacheSize counts each answer as it is on the wire, and entryCost for keeping it.
	cacheSize, entryCost = 32 << 20, 512
)

// A question has its tenant, or an answer's speed and age would tell what others look up.
type question struct {
	tenant, name string
	kind         uint16
	bothFamilies bool // in place of a kind
}

// A cache keeps answers for as long as they say.
type cache struct {
	mu      sync.Mutex
	entries map[question]*fair.Item[entry]
	ring    *fair.Ring[entry] // by tenant
}

type entry struct {
	question
	packed []byte
	at     time.Time
	life   time.Duration
}

func newCache(size int64) *cache {
	return &cache{entries: map[question]*fair.Item[entry]{}, ring: fair.NewRing[entry](size)}
}

// get returns an answer with what is left of its TTLs, or nil.
func (c *cache) get(q question) *dns.Msg {
	c.mu.Lock()
	item := c.entries[q]
	c.mu.Unlock()
	if item == nil {
		return nil
	}
	age, reply := time.Since(item.Value.at), new(dns.Msg)
	if age >= item.Value.life || reply.Unpack(item.Value.packed) != nil {
		return nil
	}
	for _, record := range slices.Concat(reply.Answer, reply.Ns) {
		record.Header().Ttl -= uint32((age + time.Second - 1) / time.Second)
	}
	return reply
}

func (c *cache) put(q question, reply *dns.Msg) {
	life := lifeOf(q, reply)
	packed, err := (&dns.Msg{MsgHdr: reply.MsgHdr, Answer: reply.Answer, Ns: reply.Ns, Compress: true}).Pack()
	if life == 0 || err != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ring.Remove(c.entries[q])
	item, dropped := c.ring.Add(q.tenant, entry{q, slices.Clone(packed), time.Now(), life}, int64(len(packed)+len(q.name)+entryCost))
	c.entries[q] = item
	for _, e := range dropped {
		delete(c.entries, e.question)
	}
}

// lifeOf is how long an answer may be kept. That there is nothing is kept only if the zone
// says for how long, as RFC 2308 has it.
func lifeOf(q question, reply *dns.Msg) time.Duration {
	life, known := longestTTL, q.bothFamilies
	for _, record := range slices.Concat(reply.Answer, reply.Ns) {
		ttl := record.Header().Ttl
		if soa, ok := record.(*dns.SOA); ok {
			ttl, known = min(ttl, soa.Minttl), true
		}
		life, known = min(life, time.Duration(ttl)*time.Second), known || record.Header().Rrtype == q.kind
	}
	if !known {
		return 0
	}
	return life
}
