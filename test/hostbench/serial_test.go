package hostbench

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/network"
)

// profile records the node's use of the CPU for a span. The returned function waits for that, and
// returns the file, which stays if KILN_BENCH_PROFILES names a folder for it.
func (s *subject) profile(t testing.TB, span time.Duration) (wait func() string) {
	dir := os.Getenv("KILN_BENCH_PROFILES")
	if dir == "" {
		dir = t.TempDir()
	}
	path := filepath.Join(dir, t.Name()+"-"+s.name+".pprof")
	var recording errgroup.Group
	recording.Go(func() error {
		response, err := http.Get(fmt.Sprintf("%s/debug/pprof/profile?seconds=%.0f", s.profiler, span.Seconds()))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		content, err := io.ReadAll(response.Body)
		if err != nil {
			return err
		}
		return os.WriteFile(path, content, 0o644)
	})
	return func() string {
		check(t, recording.Wait())
		return path
	}
}

// serialFunctions are those of a create or a delete in which only one can be at a time, by their lock.
var serialFunctions = map[string]string{
	"the database":        `bbolt\.\(\*DB\)\.Update`,
	"the template's disk": `clone\.File`,
	"the audit trail":     `audit\.\(\*Trail\)\.Record`,
	"the log":             `slog\.\(\*commonHandler\)\.handle`,
}

// serialTimes returns the milliseconds for which one of so many cycles holds each lock.
func serialTimes(t testing.TB, profile string, cycles float64) map[string]float64 {
	table := run(t, ".", "go", "tool", "pprof", "-top", "-cum", "-unit=ms", "-nodefraction=0", profile)
	times := map[string]float64{"the kernel's network": tapTime(t)}
	for lock, function := range serialFunctions {
		match := regexp.MustCompile(`(?m)([\d.]+)ms +[\d.]+% +\S*/` + function + `$`).FindStringSubmatch(table)
		if match == nil {
			t.Fatalf("the profile has nothing for %s", lock)
		}
		times[lock] = must(strconv.ParseFloat(match[1], 64))(t) / cycles
	}
	return times
}

// tapTime is the milliseconds that it takes to open and close a VM's two taps, when many do at once.
// The kernel does most of that under one lock for all namespaces.
func tapTime(t testing.TB) float64 {
	const rounds = 20
	var namespaces []*network.Namespace
	for range clients {
		ns := must(network.Bare(0))(t)
		defer ns.Close()
		namespaces = append(namespaces, ns)
	}
	var all errgroup.Group
	start := time.Now()
	for _, ns := range namespaces {
		all.Go(func() error {
			return ns.Do(func() (err error) {
				for i := 0; i < 2*rounds && err == nil; i++ {
					err = openAndClose([]string{network.ControlTap, network.WorkloadTap}[i%2])
				}
				return err
			})
		})
	}
	check(t, all.Wait())
	return time.Since(start).Seconds() * 1000 / (clients * rounds)
}

func openAndClose(tap string) error {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, _ := unix.NewIfreq(tap)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	return unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
}
