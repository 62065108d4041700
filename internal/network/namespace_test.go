package network

import (
	"context"
	"errors"
	"os"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"
)

// No VMM reads the namespace's taps, so its guest is silent.
func TestDialsOfASilentGuestTakeNoThreads(t *testing.T) {
	const dials = 500
	ns, err := Bare(os.Geteuid())
	if err != nil {
		t.Skipf("this needs root: %v", err)
	}
	defer ns.Close()
	connecting := func() (n int) {
		if err := ns.Do(func() error {
			sockets, err := os.ReadFile("/proc/thread-self/net/tcp")
			n = strings.Count(string(sockets), "\n") - 1
			return err
		}); err != nil {
			t.Fatal(err)
		}
		return n
	}

	before := pprof.Lookup("threadcreate").Count()
	ctx, cancel := context.WithCancel(t.Context())
	var dialling sync.WaitGroup
	defer dialling.Wait()
	defer cancel()
	for range dials {
		dialling.Go(func() {
			if _, err := ns.DialAgent(ctx); !errors.Is(err, context.Canceled) {
				t.Errorf("a dial ended with %v", err)
			}
		})
	}
	for deadline := time.Now().Add(time.Minute); connecting() < dials; time.Sleep(10 * time.Millisecond) {
		if t.Failed() || time.Now().After(deadline) {
			t.Fatalf("only %d sockets are in the namespace", connecting())
		}
	}
	if made := pprof.Lookup("threadcreate").Count() - before; made > dials/4 {
		t.Errorf("%d waiting dials made %d threads", dials, made)
	} else {
		t.Logf("%d waiting dials made %d threads", dials, made)
	}
}
