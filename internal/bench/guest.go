package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
)

// A workload is a script whose speed is the guest's own.
type workload struct {
	name string
	// needs is the program without which it is skipped.
	needs, script string
	// amount is how much of unit's it does, if it has a rate.
	amount float64
	unit   string
}

// workloads run in order, in a new sandbox. The first touches memory that no guest has yet,
// and must fit in the smallest sandbox.
var workloads = []workload{
	{"guest-first-touch", "dd", "dd if=/dev/zero of=/dev/null bs=24M count=1", 24, "MiB/s"},
	{"guest-memory", "dd", "dd if=/dev/zero of=/dev/null bs=4M count=256", 1024, "MiB/s"},
	{"guest-disk-write", "dd", "dd if=/dev/zero of=/var/tmp/bench bs=1M count=32 conv=fsync", 32, "MiB/s"},
	{"guest-disk-read", "dd", "dd if=/var/tmp/bench of=/dev/null bs=1M iflag=direct", 32, "MiB/s"},
	{"guest-disk-flush", "dd", `i=0; while [ $((i += 1)) -le 20 ]; do dd if=/dev/zero of=/var/tmp/bench bs=4k count=1 seek=$i conv=notrunc,fsync; done`, 20, "flushes/s"},
	{"guest-compile-c", "cc", `i=0; while [ $((i += 1)) -le 100 ]; do echo "int f$i(int n) { int s = 0; while (n--) s += n * $i % 7; return s; }"; done | cc -O2 -c -x c -o /dev/null -`, 0, ""},
	{"guest-compile-python", "python3", `python3 -c 'import glob, json; [compile(open(f).read(), f, "exec") for f in 5 * glob.glob(json.__path__[0] + "/*.py")]'`, 0, ""},
}

func (s *session) guestSpeed(ctx context.Context) error {
	possible := slices.Clone(workloads)
	return s.takeTurns(ctx, s.rounds(), func() error {
		sandbox, err := s.ready(ctx)
		if err != nil {
			return err
		}
		possible = slices.DeleteFunc(possible, func(w workload) (lacking bool) {
			if err == nil {
				lacking, err = s.timeWorkload(ctx, sandbox.ID, w)
			}
			return lacking
		})
		return cmp.Or(err, s.clear(ctx))
	})
}

func (s *session) timeWorkload(ctx context.Context, id string, w workload) (lacking bool, err error) {
	found, err := s.client.Exec(ctx, id, api.ExecRequest{Command: []string{"/bin/sh", "-c", "mkdir -p /var/tmp; command -v " + w.needs}})
	if err != nil {
		return false, err
	} else if found.Code != 0 {
		s.skip("%s: the template has no %s", w.name, w.needs)
		return true, nil
	}
	start := time.Now()
	result, err := s.client.Exec(ctx, id, api.ExecRequest{Command: []string{"/bin/sh", "-ec", w.script}})
	took := time.Since(start)
	if err != nil {
		return false, err
	} else if result.Code != 0 {
		return false, fmt.Errorf("%s ended with status %d: %.300q", w.name, result.Code, result.Stderr)
	}
	if s.add(w.name, took); w.amount > 0 {
		s.addRate(w.name, w.unit, w.amount/took.Seconds())
	}
	return false, nil
}
