package owner

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/internal/uptime"
)

// A volume is a Thing that is no sandbox: a number, which only its owner may raise.
type volume struct {
	Value   int
	Status  Status
	Deleted bool
	handle  *Handle
}

func (v *volume) Copy() Copy {
	saved := *v
	return Copy{v.Status, v.Deleted, func(State) ([]byte, error) { return json.Marshal(saved) }}
}

func (v *volume) SaveStatus(s Status) error {
	v.Status = s
	return nil
}

func (v *volume) Stop() { v.Status.Taken = true }

// A host has at most one copy of the volume.
type host struct {
	*Node
	key  Key
	copy *volume
}

func newHost(t *testing.T, name string, objects store.Store, l *lease.Lease, key Key) *host {
	h := &host{Node: New(name, chunkstore.New(objects, nil), l, slog.New(slog.DiscardHandler)), key: key}
	t.Cleanup(h.Close)
	return h
}

func (h *host) keep(v *volume) {
	h.copy, v.handle = v, h.Handle(h.key, v)
}

// take fails with saveErr after the store has been written, as if the host had crashed.
func (h *host) take(ctx context.Context, saveErr error) error {
	r, err := h.Read(ctx, h.key.Tenant, h.key.ID)
	if err != nil {
		return err
	}
	v := &volume{}
	if err := json.Unmarshal(r.Record, v); err != nil {
		return err
	}
	return h.Take(ctx, h.key, r, v.Status, func(s Status) error {
		if v.Status = s; saveErr == nil {
			h.keep(v)
		}
		return saveErr
	})
}

// sync publishes the copy, and drops one that is taken or deleted.
func (h *host) sync(ctx context.Context) error {
	v := h.copy
	err := v.handle.Publish(ctx)
	if err == nil && !v.Deleted {
		v.Status.MarkPublished(v.Status.Version)
	} else if err == nil || errors.Is(err, ErrTaken) {
		if err = v.handle.Release(ctx); err == nil {
			h.copy = nil
		}
	}
	return err
}

// Lone nodes pass a volume round through a store that fails. Whoever may use it has its latest
// value, and after its deletion no copy comes back and nothing stays in the store.
func TestOneOwnerAtATimeAndNothingLeft(t *testing.T) {
	for seed := range uint64(300) {
		synctest.Test(t, func(t *testing.T) {
			ctx, random, objects, faults := t.Context(), rand.New(rand.NewPCG(seed, 0)), &storetest.Memory{}, true
			faulty := storetest.Faulty{Store: objects, Decide: func(storetest.Call) (fate storetest.Fate) {
				if faults && random.IntN(5) == 0 {
					fate.Outcome = storetest.Outcome(random.IntN(4))
				}
				return fate
			}}
			var hosts []*host
			for i := range 3 {
				hosts = append(hosts, newHost(t, fmt.Sprint("node", i), faulty, nil, Key{Tenant: "acme", ID: "volume"}))
			}
			hosts[0].keep(&volume{})
			latest, deleted := 0, false
			step := func(h *host, kind int) {
				switch v := h.copy; {
				case v == nil:
					_ = h.take(ctx, map[bool]error{true: errors.New("crashed")}[kind == 0])
				case kind < 2 || v.Deleted || v.Status.Taken:
					_ = h.sync(ctx)
				case kind < 4:
					_, _ = v.handle.Begin(), v.handle.Offer()
				case v.handle.Withdraw(ctx) != nil:
				case v.Value != latest || deleted:
					t.Fatalf("seed %d: %s may use the value %d; the latest is %d, and deleted is %t", seed, h.id, v.Value, latest, deleted)
				case kind == 4:
					v.Value, latest = latest+1, latest+1
					v.Status.Version++
				default:
					v.Deleted, deleted = true, true
				}
			}
			for range 200 {
				step(hosts[random.IntN(len(hosts))], random.IntN(5))
			}
			faults = false
			for range 5 {
				for _, h := range hosts {
					step(h, 5)
					step(h, 5)
				}
			}
			if left, _ := objects.List(ctx, ""); !deleted || len(left) > 0 || hosts[0].copy != nil || hosts[1].copy != nil || hosts[2].copy != nil {
				t.Fatalf("seed %d: deleted is %t, and the store has %v", seed, deleted, left)
			}
		})
	}
}

type silentPeers struct{}

func (silentPeers) Alive() []string                               { return nil }
func (silentPeers) Taken(context.Context, string, string, string) {}

func TestAHeldThingIsTakenOnlyOnceItsFenceIsShut(t *testing.T) {
	defer func(usual func() time.Duration) { uptime.Now = usual }(uptime.Now)
	synctest.Test(t, func(t *testing.T) {
		boot := time.Now()
		uptime.Now = func() time.Duration { return time.Since(boot) }
		takeFromASilentNode(t)
	})
}

func takeFromASilentNode(t *testing.T) {
	ctx, objects, key := t.Context(), &storetest.Memory{}, Key{Tenant: "acme", ID: "volume", Recover: true}
	start := func(ctx context.Context, name string) *host {
		l := lease.New(lease.Config{Store: objects, Node: name, Duration: 30 * time.Second, Margin: time.Second, Log: slog.New(slog.DiscardHandler)})
		go l.Run(ctx)
		return newHost(t, name, objects, l, key)
	}
	renewing, cutOff := context.WithCancel(ctx)
	defer cutOff()
	a, b := start(renewing, "a"), start(ctx, "b")
	a.keep(&volume{Value: 7})
	former := a.copy.handle
	if err := errors.Join(former.AwaitLease(ctx), former.Begin(), former.Publish(ctx)); err != nil {
		t.Fatal(err)
	}
	if moved, ok := errors.AsType[*MovedError](b.take(ctx, nil)); !ok || moved.Node != "a" {
		t.Fatalf("the take from a node that answers gives %v", moved)
	}
	b.Join(silentPeers{})
	cutOff()
	for err := b.take(ctx, nil); err != nil; err = b.take(ctx, nil) {
		if _, ok := errors.AsType[*LeaseError](err); !ok {
			t.Fatal(err)
		}
		time.Sleep(100 * time.Millisecond)
	}
	if former.Fence() == nil || b.copy.handle.Fence() == nil || b.copy.Value != 7 {
		t.Errorf("at the take, the fences give %v and %v, and the value is %d", former.Fence(), b.copy.handle.Fence(), b.copy.Value)
	}
	if err := b.copy.handle.Renew(ctx); err != nil {
		t.Errorf("the new owner's fence stays shut: %v", err)
	}
	if err := former.Publish(ctx); !errors.Is(err, ErrTaken) || !a.copy.Status.Taken {
		t.Errorf("the former owner's write gives %v", err)
	}
}

func TestALoneNodeOpensNoFence(t *testing.T) {
	h := newHost(t, "alone", &storetest.Memory{}, nil, Key{Tenant: "acme", ID: "volume", Recover: true})
	h.keep(&volume{})
	if err := h.copy.handle.Renew(t.Context()); !errors.Is(err, ErrAlone) {
		t.Errorf("got %v", err)
	}
}
