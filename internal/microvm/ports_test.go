package microvm

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
)

// scriptedAgent answers each request with head, and then does the rest.
func scriptedAgent(t *testing.T, head string, rest func(net.Conn)) *Agent {
	agent := newAgent(func(context.Context) (net.Conn, error) {
		ours, theirs := net.Pipe()
		go func() {
			defer theirs.Close()
			if _, err := http.ReadRequest(bufio.NewReader(theirs)); err == nil {
				_, _ = io.WriteString(theirs, head)
				rest(theirs)
			}
		}()
		return ours, nil
	}, "token")
	t.Cleanup(func() { _ = agent.Close() })
	return agent
}

func TestWhatAnAgentsRefusalMeans(t *testing.T) {
	for head, want := range map[string]string{
		"HTTP/1.1 404 Not Found\r\n\r\n":                          "answered 404",
		"HTTP/1.1 502 Bad Gateway\r\n\r\n":                        ErrPortClosed.Error(),
		"HTTP/1.1 503 Busy\r\n\r\n{\"message\":\"a\\u001b\"}":     `503 "a\x1b"`,
		"HTTP/1.1 101 OK\r\n" + strings.Repeat("A: b\r\n", 1<<16): "",
	} {
		if _, err := scriptedAgent(t, head, func(net.Conn) {}).Ports.Dial(t.Context(), 80); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", head, err, want)
		}
	}
}

func TestADialEndsWithItsRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hungUp := false
		agent := scriptedAgent(t, "HTTP", func(conn net.Conn) {
			_, _ = io.Copy(io.Discard, conn)
			hungUp = true
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://guest:80/", nil)
		if response, err := agent.Ports.RoundTrip(request); err == nil {
			t.Fatal(response.Body.Close(), "a silent agent gave an answer")
		}
		if synctest.Wait(); !hungUp {
			t.Error("the connection to the agent is still open")
		}
	})
}

// The clock is synctest's, so the times are exact.
func TestConnectionsShareTheBandwidth(t *testing.T) {
	const connections, each, rate = 4, 1 << 20, 1 << 20
	for name, use := range map[string]func(ours, theirs net.Conn) (from, to net.Conn){
		"in":  func(ours, theirs net.Conn) (_, _ net.Conn) { return ours, theirs },
		"out": func(ours, theirs net.Conn) (_, _ net.Conn) { return theirs, ours },
	} {
		synctest.Test(t, func(t *testing.T) {
			guests := make(chan net.Conn)
			ports := scriptedAgent(t, "HTTP/1.1 101 OK\r\n\r\n", func(conn net.Conn) {
				guests <- conn
				<-t.Context().Done()
			}).Ports
			var transfers sync.WaitGroup
			ports.Limit(0, 100*rate)
			var pairs [][2]net.Conn
			for range connections {
				conn, err := ports.Dial(t.Context(), 80)
				if err != nil {
					t.Fatal(err)
				}
				pairs = append(pairs, [2]net.Conn{conn, <-guests})
			}
			ports.Limit(0, rate) // which holds for open connections too
			start := time.Now()
			for _, pair := range pairs {
				from, to := use(pair[0], pair[1])
				transfers.Go(func() { _, _ = from.Write(make([]byte, each)) })
				transfers.Go(func() { _, _ = io.CopyN(io.Discard, to, each) })
			}
			transfers.Wait()
			if took, want := time.Since(start).Seconds(), float64(connections*each/rate); took < want-0.2 || took > want {
				t.Errorf("%s: took %v s, want %v s less the burst", name, took, want)
			}
		})
	}
}

// limitedMachine counts changes of its limit.
type limitedMachine struct {
	vmm.Machine
	calls int
	err   error
}

func (m *limitedMachine) LimitDisks(context.Context, vmm.DiskLimit) error {
	m.calls++
	return m.err
}

func TestTheVMMHearsOnlyOfChangedLimits(t *testing.T) {
	usual, low := vmm.DiskLimit{BytesPerSecond: 9, OpsPerSecond: 9}, vmm.DiskLimit{BytesPerSecond: 9, OpsPerSecond: 1}
	machine := &limitedMachine{}
	vm := &VM{Slot: &vmm.Slot{Process: &vmm.Process{}}, controls: newControls(machine)}
	vm.shape.Store(&vmm.Shape{DiskLimit: usual})
	for i, step := range []struct {
		limit vmm.DiskLimit
		err   error
		calls int
	}{{usual, nil, 0}, {low, nil, 1}, {low, nil, 1}, {usual, errors.New("halfway"), 2}, {low, nil, 3}} {
		machine.err = step.err
		if err := vm.LimitDisks(t.Context(), step.limit); !errors.Is(err, step.err) || machine.calls != step.calls {
			t.Fatalf("step %d: %d calls, want %d: %v", i, machine.calls, step.calls, err)
		}
	}
}
