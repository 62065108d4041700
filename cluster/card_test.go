package cluster

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cpu"
	"github.com/kilnvm/kiln/test/testenv"
)

func templates(prefix string, count int) (keys []string) {
	for i := range count {
		keys = append(keys, fmt.Sprint(prefix, i))
	}
	return keys
}

// typical is the card of a production host.
func typical() card {
	return card{
		run: 4e9, stamp: 1.8e15, peerPort: 7947, version: "v1.4.0", secrets: "abc", state: Ready, sandboxes: 300, capacity: room(300, 1000),
		labels:   map[string]string{"zone": "eu-west-1a", "rack": "r12"},
		platform: api.Platform{VMM: "firecracker", Version: "1.16.1", Format: "8.0.0", CPU: "GenuineIntel-6-143-8", HostKernel: "6.12", Network: "tap"},
	}
}

func TestTheLargestCardFits(t *testing.T) {
	c := card{labels: map[string]string{"a": strings.Repeat("v", maxLabels-4)}}
	for _, n := range c.numbers() {
		*n = math.MaxInt64
	}
	for _, text := range c.texts() {
		*text = strings.Repeat("é", 1000)
	}
	c.secrets, c.peerPort = strings.Repeat("s", maxSecrets*fingerprintSize), math.MaxUint16
	many := templates("v", 100)
	c.restorable = newRestorable(api.Restorable{CPU: "a", HostKernels: many, Formats: many})
	c.restorable.features = 64 * int64(len(cpu.Features{}))
	if err := checkLabels(c.labels); err != nil {
		t.Fatal(err)
	}
	for _, count := range []int{0, 1, 100, 100_000} {
		wire := c.encode(templates("t", count))
		got, err := decodeCard(wire)
		if len(wire) > memberlist.MetaMaxSize || err != nil || got.warm.has("t0") != (count > 0) {
			t.Errorf("with %d templates: %d bytes, a digest of %d, %v", count, len(wire), len(got.warm), err)
		}
	}
}

func TestTheDigestIsRarelyWrong(t *testing.T) {
	for count, most := range map[int]float64{1: 0.01, 20: 0.01, 128: 0.01, 400: 0.11, 100_000: 0.11} {
		keys := templates("t", count)
		c, err := decodeCard(typical().encode(keys))
		if err != nil {
			t.Fatal(err)
		}
		if i := slices.IndexFunc(keys[:min(count, 400)], func(key string) bool { return !c.warm.has(key) }); i >= 0 {
			t.Errorf("of %d templates, number %d is missing", count, i)
		}
		wrong := len(slices.DeleteFunc(templates("other", 10_000), func(key string) bool { return !c.warm.has(key) }))
		if float64(wrong)/10_000 > most {
			t.Errorf("with %d templates, %d of 10000 others seem warm", count, wrong)
		}
	}
}

// Nodes one release apart must read each other's cards.
func TestCardsOfOtherReleases(t *testing.T) {
	const first = "010a4b80d0acf30e8080e2c4f2a29903008b3eac02e807ac0264bc0580808080a01f80808080b00980808080900380808080f0158080808080fa0180808080804b" +
		"8080808080198080808080af01220572656164792a0676312e342e3032036162633a0b66697265637261636b65724206312e31362e314a05382e302e3052144765" +
		"6e75696e65496e74656c2d362d3134332d386204362e31326a0374617012087261636b3d723132120f7a6f6e653d65752d776573742d31611a08400a2000000000" +
		"00"
	wire, _ := hex.DecodeString(first)
	want := typical()
	want.warm = newDigest([]string{"python"}, maxDigest)
	if got, err := decodeCard(wire); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("the first release's card: got %+v, %v; this one's is %x", got, err, want.encode([]string{"python"}))
	}

	later := protowire.AppendString(protowire.AppendTag(slices.Clone(wire), 99, protowire.BytesType), "a new text")
	later = protowire.AppendVarint(protowire.AppendTag(later, 100, protowire.VarintType), 7)
	later = slices.Insert(later, 3+int(later[2]), 2, 7, 42) // the formats, the features, and one more number
	later[2] += 3
	want.formats, want.restorable.features = 2, 7
	if got, err := decodeCard(later); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("a card with more fields: got %+v, %v", got, err)
	}
	wire[0]++
	if _, err := decodeCard(wire); err == nil {
		t.Error("a card of another format was read")
	}
}

func TestAnOlderCardNeverReplacesANewer(t *testing.T) {
	v, c, address := newView(time.Now), typical(), netip.MustParseAddrPort("192.0.2.1:1")
	at := func(run, stamp int64) []byte {
		c.run, c.stamp, c.sandboxes = run, stamp, stamp
		return c.encode(nil)
	}
	for i, step := range []struct {
		do   func()
		want int
	}{
		{func() { _ = v.alive("a", address, at(1, 10)) }, 10},
		{func() { v.answered("a", at(1, 30)) }, 30},
		{func() { _ = v.alive("a", address, at(1, 20)) }, 30},
		{func() { v.answered("a", at(1, 25)) }, 30},
		{func() { _ = v.alive("a", address, at(2, 5)) }, 5}, // it restarted, with its clock set back
		{func() { v.answered("a", at(1, 40)) }, 5},
		{func() { _ = v.alive("a", address, at(2, 1<<55)) }, 1 << 55}, // its clock is far ahead
	} {
		step.do()
		if m, _ := v.member("a"); m.Sandboxes != step.want || m.Measured.After(time.Now()) {
			t.Errorf("step %d: got the card %d of %v, want %d", i, m.Sandboxes, m.Measured, step.want)
		}
	}
}

// messages are one of each thing that a node reads from another.
func messages() [][]byte {
	card := typical().encode(templates("t", 5))
	list, _ := json.Marshal(roster{
		Format: format, Members: []record{{"b", netip.MustParseAddrPort("192.0.2.1:1"), card}}, Removed: map[string]removal{"c": {1, time.Now()}},
	})
	return [][]byte{card, list, append([]byte{kindRoster}, list...), cardMessage{1, "b", nil}.encode(kindQuestion), cardMessage{1, "b", card}.encode(kindAnswer)}
}

// hear hands bytes to every reader, and checks that the node can still use all it knows.
func hear(t *testing.T, c *Cluster, data []byte) {
	d := delegate{c}
	d.NotifyUpdate(&memberlist.Node{Name: "b", Addr: net.IPv4(192, 0, 2, 1), Port: 1, Meta: data})
	d.NotifyMsg(data)
	d.MergeRemoteState(data, false)
	order(c.view, Want{Warm: "t"})
	for _, m := range c.Members() {
		if _, err := netip.ParseAddrPort(m.PeerAddress); err != nil || m.Liveness == "" || m.Sandboxes < 0 || m.Capacity.Memory.Admissible < 0 {
			t.Fatalf("after %x there is the member %+v", data, m)
		}
	}
	var r roster
	if err := json.Unmarshal(d.LocalState(false), &r); err != nil {
		t.Fatalf("after %x the roster is unreadable: %v", data, err)
	}
}

func offline(t testing.TB) *Cluster {
	t.Helper()
	c, err := newCluster(Config{ID: "a", Gossip: "127.0.0.1:0", Secrets: []string{oldSecret}})
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestDamagedGossipDoesNoHarm(t *testing.T) {
	random, whole := rand.New(rand.NewPCG(9, 9)), messages()
	for range 100 {
		c := offline(t)
		for range 200 {
			hear(t, c, testenv.Damage(random, whole[random.IntN(len(whole))]))
		}
	}
}

func FuzzGossip(f *testing.F) {
	testenv.Seed(f, append(messages(), nil)...)
	f.Fuzz(func(t *testing.T, data []byte) { hear(t, offline(t), data) })
}
