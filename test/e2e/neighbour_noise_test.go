package e2e

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http/httptrace"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/probe"
)

// A noise is one way for a tenant to take more than its share. All of it stays in the world.
type noise struct {
	name string
	// make returns once the noise is at its height, and keeps it up until the test ends. The
	// noisy tenant is then deleted.
	make func(t testing.TB, h *smallHost, noisy customer)
	// also, if set, is more for the quiet tenant to do, which is too slow to do under every noise.
	also func(t testing.TB, quiet *quietTenant)
}

var noises = []noise{
	{name: "disk", make: func(t testing.TB, h *smallHost, noisy customer) { h.fillDisk(t, noisy) }},
	{name: "memory", make: func(t testing.TB, h *smallHost, noisy customer) { h.fillMemory(t, noisy) }},
	{name: "connections out", make: floodConnectionsOut},
	{name: "connections in", make: floodConnectionsIn},
	{name: "signed links", make: floodSignedLinks},
	{name: "DNS", make: floodDNS},
	{name: "builds", make: floodBuilds, also: func(t testing.TB, quiet *quietTenant) { quiet.bakeBusybox(t) }},
	{name: "stalled bodies", make: stallBodies},
	{name: "silent guests", make: stallInGuests},
}

// probing makes a sandbox in which the probe takes orders.
func (c customer) probing(t testing.TB) box {
	b := c.create(t, api.CreateRequest{Template: noisyTemplate})
	b.start(api.ExecRequest{Command: []string{probe.Path}})
	eventually(t, func() error { return b.tryOrder(probe.Order{Do: probe.Print}) })
	return b
}

// keepUp has so many clients repeat an act, each with a rest in between, until the test ends.
func keepUp(t testing.TB, clients int, rest time.Duration, act func(context.Context)) {
	var all sync.WaitGroup
	t.Cleanup(all.Wait)
	for range clients {
		all.Go(func() {
			for act(t.Context()); retry.Sleep(t.Context(), rest) == nil; {
				act(t.Context())
			}
		})
	}
}

// awaitAtLeast shows that a noise is really being made.
func awaitAtLeast[N int | int64](t testing.TB, want N, what string, count func() N) {
	t.Helper()
	eventually(t, func() error {
		if got := count(); got < want {
			return fmt.Errorf("the noise has come to %d %s, not %d", got, what, want)
		}
		return nil
	})
}

// Two sandboxes ask for more connections than the host has for all, and keep what they get.
func floodConnectionsOut(t testing.TB, h *smallHost, noisy customer) {
	const server = "203.0.113.50:7000"
	var arrived atomic.Int64
	go acceptEach(h.listen(t, server), func(conn net.Conn) {
		arrived.Add(1)
		_, _ = io.Copy(io.Discard, conn)
	})
	for range 2 {
		noisy.probing(t).order(probe.Order{Do: probe.Hold, Address: server, Count: 300})
	}
	awaitAtLeast(t, 200, "connections", arrived.Load)
}

func floodConnectionsIn(t testing.TB, _ *smallHost, noisy customer) {
	b := noisy.probing(t)
	var held, refused atomic.Int64
	keepUp(t, 600, time.Second, func(ctx context.Context) {
		tunnel, err := noisy.Dial(ctx, b.ID, probe.Port)
		if err != nil {
			refused.Add(1)
			return
		}
		defer tunnel.Close()
		held.Add(1)
		<-ctx.Done()
	})
	awaitAtLeast(t, 200, "tunnels", held.Load)
	awaitAtLeast(t, 600, "tries", func() int64 { return held.Load() + refused.Load() })
}

// About 100 wrong links a second come with no key, from the quiet tenant's own address.
func floodSignedLinks(t testing.TB, h *smallHost, _ customer) {
	var answered atomic.Int64
	keepUp(t, 2, 20*time.Millisecond, func(ctx context.Context) {
		if _, _, err := h.near.fetch(ctx, linkToRead("/kept/any", rand.Text())); err == nil {
			answered.Add(1)
		}
	})
	awaitAtLeast(t, 100, "links", answered.Load)
}

// No name is asked for twice, and the server leaves half of them unanswered.
func floodDNS(t testing.TB, h *smallHost, noisy customer) {
	for _, domain := range []string{"absent.test.", silentDomain} {
		noisy.probing(t).order(probe.Order{Do: probe.LookUp, Address: guestResolver, Data: []byte(domain), Count: 100})
		awaitAtLeast(t, 50, "queries", func() int { return h.askedUnder(domain) })
	}
}

// Each build differs from all others, so none joins another.
func floodBuilds(t testing.TB, h *smallHost, noisy customer) {
	image, before := vmmtest.Busybox(t), len(h.vmPIDs())
	keepUp(t, 12, time.Second, func(context.Context) {
		_, _ = noisy.bake(t, api.BuildRequest{Name: "flood", Ready: ": " + rand.Text()}, image)
	})
	awaitAtLeast(t, 1, "VMs", func() int { return len(h.vmPIDs()) - before })
}

// Clients with no key stop in the middle of a body, and come again when they are cut off.
func stallBodies(t testing.TB, h *smallHost, _ customer) {
	const clients, start = 1000, "POST /v1/sandboxes HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{"
	var stalled atomic.Int64
	keepUp(t, clients, 10*time.Second, func(ctx context.Context) {
		conn, err := h.far.DialContext(ctx, "tcp", strings.TrimPrefix(h.url, "http://"))
		if err != nil {
			return
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if _, err := io.WriteString(conn, start); err == nil {
			stalled.Add(1)
			_, _ = io.Copy(io.Discard, conn)
		}
	})
	awaitAtLeast(t, clients, "requests", stalled.Load)
}

// Two guests stop answering, and requests pile up at their public ports.
func stallInGuests(t testing.TB, h *smallHost, noisy customer) {
	const clients = 300
	for range 2 {
		before := h.vmPIDs()
		b := noisy.create(t, api.CreateRequest{Access: api.Access{Ingress: &api.Ingress{PublicPorts: []int{80}}}})
		added := slices.DeleteFunc(h.vmPIDs(), func(pid int) bool { return slices.Contains(before, pid) })
		if len(added) != 1 {
			t.Fatalf("a create added the VMMs %v", added)
		}
		check(t, syscall.Kill(added[0], syscall.SIGSTOP))
		var sent atomic.Int64
		trace := &httptrace.ClientTrace{WroteHeaders: func() { sent.Add(1) }}
		keepUp(t, clients, 3*time.Second, func(ctx context.Context) {
			_, _, _ = h.far.fetch(httptrace.WithClientTrace(ctx, trace), "/", api.SandboxHeader, b.ID, api.PortHeader, "80")
		})
		awaitAtLeast(t, clients, "requests", sent.Load)
	}
}
