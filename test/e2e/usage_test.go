package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func near(t testing.TB, what string, got, want float64) {
	t.Helper()
	if math.Abs(got-want) > 1e-6*want {
		t.Errorf("%s is %f, want %f", what, got, want)
	}
}

// storedUsage sums a sandbox's spans as a billing system would, from the store alone.
func (n *testNode) storedUsage(t testing.TB, id string) (sum api.Amounts) {
	seen := map[string]bool{}
	for path := range n.storeFiles() {
		if !strings.Contains(path, "/store/usage/") {
			continue
		}
		var batch struct {
			ID    string
			Spans []struct {
				Sandbox     string
				Start, End  time.Time
				CPUs        float64
				EgressBytes int64 `json:"egress_bytes"`
			}
		}
		check(t, json.Unmarshal(must(os.ReadFile(path))(t), &batch))
		equal(t, "that the id of "+path+" is taken", seen[batch.ID], false)
		seen[batch.ID] = true
		for _, span := range batch.Spans {
			if span.Sandbox == id {
				sum.CPUSeconds += span.CPUs * span.End.Sub(span.Start).Seconds()
				sum.EgressBytes += span.EgressBytes
			}
		}
	}
	return sum
}

func TestUsageAndRetentionFollowTheClock(t *testing.T) {
	testenv.Slow(t)
	const day = 24 * time.Hour
	ctx := t.Context()
	n, advance := startInProcess(t)
	n.publishBusybox(t)
	c := n.customer(t, "acme", api.Quota{})
	c.update(t, api.UpdateTenantRequest{RetentionSeconds: new(int64((30 * day).Seconds()))})
	parent := c.create(t, api.CreateRequest{})
	advance(2 * day)
	child := parent.fork(1)[0]
	advance(day)
	eventually(t, func() error {
		if got := n.storedUsage(t, parent.ID).CPUSeconds; got < (3 * day).Seconds() {
			return fmt.Errorf("the store has %f vCPU-seconds", got)
		}
		return nil
	})
	child.delete()
	hourFrom := func(start time.Time) *api.Usage {
		return must(n.AsTenant(c.name).Usage(ctx, api.UsageOptions{From: start, To: start.Add(time.Hour), BySandbox: true}))(t)
	}
	before, after := hourFrom(parent.CreatedAt.Add(day)), hourFrom(child.CreatedAt.Add(time.Hour))
	near(t, "the vCPU-seconds of an hour before the fork", before.Total.CPUSeconds, 3600)
	near(t, "the vCPU-seconds of an hour after it", after.Total.CPUSeconds, 7200)
	near(t, "the memory byte-seconds", after.Total.MemoryByteSeconds, 7200*(128<<20))
	equal(t, "the lines before and after", fmt.Sprint(len(before.Lines), len(after.Lines)), "1 2")

	// A suspension that outlasts the retention loses nothing.
	c.update(t, api.UpdateTenantRequest{Suspended: new(true)})
	paused := c.seenByOperator(parent).await(api.StatePaused)
	advance(40 * day)
	n.awaitChores(t)
	c.update(t, api.UpdateTenantRequest{Suspended: new(false)})
	advance(29 * day)
	n.awaitChores(t)
	equal(t, "the state 69 days on", parent.get().State, api.StatePaused)
	resting := hourFrom(paused.PausedAt.Add(35 * day)).Total
	near(t, "a paused sandbox's vCPU-seconds", resting.CPUSeconds, 0)
	near(t, "its stored byte-seconds", resting.StoredByteSeconds, 3600*float64(c.used(t).StoredBytes))
	equal(t, "that it stores something", resting.StoredByteSeconds > 0, true)
	advance(2 * day)
	parent.awaitGone()
}

func TestUsageAndQuotasOutliveACrash(t *testing.T) {
	testenv.Slow(t)
	const sent = 1 << 20
	ctx := t.Context()
	w := newWorld(t)
	received := make(chan error, 1)
	go acceptEach(w.listen(t, "203.0.113.10:9000"), func(conn net.Conn) {
		_, err := io.CopyN(io.Discard, conn, sent)
		received <- errors.Join(err, conn.Close())
	})
	n := w.newNode(t, "")
	n.start(t)
	n.publishBusybox(t)
	c := n.customer(t, "acme", api.Quota{Holdings: api.Holdings{Running: 1}})
	b := c.create(t, api.CreateRequest{})
	born := time.Now()
	b.checkpoint(api.CheckpointRequest{})
	b.sh(fmt.Sprintf("head -c %d /dev/zero | nc 203.0.113.10 9000", sent))
	check(t, <-received)
	total := func(from, to time.Time) api.Amounts {
		return must(c.Usage(ctx, api.UsageOptions{From: from, To: to}))(t).Total
	}
	eventually(t, func() error {
		if got := total(born, time.Time{}).EgressBytes; got != sent {
			return fmt.Errorf("the egress is %d bytes", got)
		}
		return nil
	})
	held := c.used(t)

	// The VM runs on while the node is down, and each second of it counts once.
	for range 2 {
		n.stop(syscall.SIGKILL)
		n.start(t)
	}
	now := time.Now()
	near(t, "the vCPU-seconds", total(born, now).CPUSeconds, now.Round(0).Sub(born).Seconds())
	equal(t, "the egress", total(born, now).EgressBytes, sent)
	equal(t, "what is in use", c.used(t), held)
	wantError(t, failure(c.Fork(ctx, b.ID, api.ForkRequest{})), api.CodeQuotaExceeded)

	// A VM that ends while the node is down is not charged for the time after.
	n.stop(syscall.SIGKILL)
	n.killVMs()
	died := time.Now()
	n.start(t)
	b.await(api.StateFailed)
	near(t, "the vCPU-seconds of a dead VM", total(died, time.Time{}).CPUSeconds, 0)
	equal(t, "what is in use", c.used(t), api.Holdings{StoredBytes: held.StoredBytes})

	all := total(b.CreatedAt, time.Time{})
	eventually(t, func() error {
		if got := n.storedUsage(t, b.ID); got.EgressBytes != sent || math.Abs(got.CPUSeconds-all.CPUSeconds) > 1e-6 {
			return fmt.Errorf("the store has %+v, and the API says %+v", got, all)
		}
		return nil
	})
}
