package e2e

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testimage"
)

// The benchmarks of lazy starts are slow, so each takes its own number of samples, or else
// KILN_BENCH_SAMPLES. KILN_BENCH_SHRINK divides their large sizes, for a quick try.

func setting(b *testing.B, name string, usual int) int {
	return must(strconv.Atoi(cmp.Or(os.Getenv(name), strconv.Itoa(usual))))(b)
}

func samples(b *testing.B, usual int) int { return setting(b, "KILN_BENCH_SAMPLES", usual) }
func shrunk(b *testing.B, size int) int   { return size / setting(b, "KILN_BENCH_SHRINK", 1) }

// newFarFleet has no node yet. Its bucket is behind storetest's far link.
func newFarFleet(b *testing.B) *meteredFleet {
	b.Setenv("KILN_TEST_SLOW", "1") // as a fleet and a bucket ask
	f := &meteredFleet{testFleet: wireFleet(b), config: roomy}
	url, options, far := someBucket(b)
	if !far {
		link := storetest.NewFarLink(options)
		b.Cleanup(link.Close)
		options = link.Options
	}
	f.meter, f.objects = options, must(store.Open(url, options))(b)
	f.offerBucket(b, url, options)
	return f
}

const roomy = `
[sandbox]
memory = "256MiB"
disk = "1GiB"
start_timeout = "10m"
[admission]
cpu_overcommit = 100
memory_overcommit = 100
memory_reserve = "256MiB"
disk_reserve = "256MiB"
`

// figures are samples, by their unit.
type figures map[string][]float64

func (f figures) add(unit string, value float64) { f[unit] = append(f[unit], value) }

func (f figures) median(unit string) float64 {
	sorted := slices.Sorted(slices.Values(f[unit]))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// ratio adds that of two medians.
func (f figures) ratio(unit, over, under string) { f.add(unit, f.median(over)/f.median(under)) }

// report gives each unit's median.
func (f figures) report(b *testing.B) {
	for b.Loop() {
	}
	for _, unit := range slices.Sorted(maps.Keys(f)) {
		b.ReportMetric(f.median(unit), unit)
		if strings.HasSuffix(unit, "-ms") && len(f[unit]) > 1 {
			b.Logf("the samples of %s are %.0f", unit, f[unit])
		}
	}
	b.ReportMetric(0, "ns/op")
}

// timeStart adds the time of a start and a first command, and what they fetched.
func (f *meteredFleet) timeStart(b *testing.B, to figures, name string, start func() box) (sandbox box) {
	before, began := f.traffic(b), time.Now()
	sandbox = start()
	b.Logf("%s started after %v: %s", name, time.Since(began).Round(time.Millisecond), sandbox.Phases)
	sandbox.firstCommand()
	to.add(name+"-ms", time.Since(began).Seconds()*1000)
	passed := f.traffic(b).Since(before)
	to.add(name+"-MiB", float64(passed.Downloaded)/mib)
	to.add(name+"-requests", float64(passed.Requests))
	return sandbox
}

// BenchmarkLazyCreate times a create and a first command: of a template of 2 GiB on the node that
// built it, and of that and one of 200 MiB on a new node for each sample.
func BenchmarkLazyCreate(b *testing.B) {
	f, all := newFarFleet(b), figures{}
	large, builder := shrunk(b, 2048*mib), f.join(b)
	builder.bakeLayers(b, api.BuildRequest{Name: "small"}, bulkyImage(b, 1, shrunk(b, 200*mib)))
	builder.bakeLayers(b, api.BuildRequest{Name: "large"}, bulkyImage(b, 2, large))
	sample := func(m *member, to figures, name, template string) {
		m.awaitSpares(b)
		time.Sleep(time.Second)
		f.timeStart(b, to, name, func() box { return m.createHere(b, api.CreateRequest{Template: template}) }).delete()
	}

	syscall.Sync()
	sample(builder, figures{}, "warming", "large")
	for range samples(b, 3) {
		sample(builder, all, "local", "large")
	}
	builder.leave()
	for range samples(b, 3) {
		for _, name := range []string{"small", "large"} {
			empty := f.join(b)
			sample(empty, all, name, name)
			empty.leave()
			empty.kill()
		}
	}
	all.add("%-of-large", 100*all.median("large-MiB")*mib/float64(large))
	all.ratio("large/small", "large-ms", "small-ms")
	all.ratio("large/local", "large-ms", "local-ms")
	all.report(b)
}

const busy = "busy"

// bakeBusy builds a template with room for 512 MiB in use.
func (m *member) bakeBusy(b *testing.B) {
	size := api.Size{MemoryBytes: int64(shrunk(b, 512*mib) + 256*mib)}
	m.bakeLayers(b, api.BuildRequest{Name: busy, Size: size}, bulkyImage(b, 0, 0))
}

// createBusy makes a sandbox that has random bytes in so much of its memory.
func (m *member) createBusy(b *testing.B, size int) box {
	sandbox := m.createHere(b, api.CreateRequest{Template: busy})
	sandbox.sh(fmt.Sprintf("mkdir /held && mount -t tmpfs -o size=100%% held /held && dd if=/dev/urandom of=/held/data bs=1M count=%d", size/mib))
	sandbox.expect("stat -c %s /held/data", fmt.Sprint(size))
	return sandbox
}

// BenchmarkLazyResume times a resume on an empty node and a first command, with 512 MiB in use, in
// a fleet of release 1 and in one of this build.
func BenchmarkLazyResume(b *testing.B) {
	all := figures{}
	for _, name := range []string{"release1", "now"} {
		f := newFarFleet(b)
		join := map[string]func(testing.TB) *member{"release1": f.joinRelease1, "now": f.join}[name]
		m := join(b)
		m.bakeBusy(b)
		sandbox := m.createBusy(b, shrunk(b, 512*mib))
		for range samples(b, 1) {
			sandbox.pause(stored)
			m.leave()
			m.kill()
			syscall.Sync()
			m = join(b)
			sandbox = f.timeStart(b, all, name, func() box { return m.resumeHere(b, sandbox) })
		}
		sandbox.delete()
		m.kill()
	}
	all.ratio("now/release1", "now-ms", "release1-ms")
	all.report(b)
}

// BenchmarkLazyPause counts what the node reads, from files and sockets, for a stored pause with
// 512 MiB in use: the first, and one after 10 MiB of that has changed.
func BenchmarkLazyPause(b *testing.B) {
	f, all := newFarFleet(b), figures{}
	m := f.join(b)
	m.bakeBusy(b)
	sandbox := m.createBusy(b, shrunk(b, 512*mib))
	read := func() float64 { return counter(b, fmt.Sprintf("/proc/%d/io", m.process.Process.Pid), "rchar") }
	pause := func(name string) {
		m.awaitSpares(b)
		before, passed := read(), f.traffic(b)
		all.add(name+"-ms", timed(func() { sandbox.pause(stored) }).Seconds()*1000)
		all.add(name+"-read-MiB", (read()-before)/mib)
		all.add(name+"-sent-MiB", float64(f.traffic(b).Since(passed).Uploaded)/mib)
	}
	pause("first")
	for range samples(b, 3) {
		sandbox.resume()
		sandbox.sh("dd if=/dev/urandom of=/held/data bs=1M count=10 conv=notrunc")
		pause("later")
	}
	all.ratio("later/first", "later-read-MiB", "first-read-MiB")
	all.report(b)
}

// noteGaps wakes every 50 ms, and notes by how many microseconds it was late if that is over 200 ms.
// It goes by the time of day, since a guest's other clocks can stand still with it.
const noteGaps = `mkfifo /run/never; : >/run/gaps; last=${EPOCHREALTIME/./}
	while :; do
		read -t 0.05 <>/run/never
		now=${EPOCHREALTIME/./}; late=$((now - last - 50000)); last=$now
		[ $late -lt 200000 ] || echo $late >>/run/gaps
	done`

// BenchmarkLazyMove drains a node of a sandbox that has never been stored, with 64 MiB and with 512 MiB in
// use. The guest notes how long it stands still, until it has all its bytes on the other node.
func BenchmarkLazyMove(b *testing.B) {
	f, all := newFarFleet(b), figures{}
	from, to := f.join(b), f.join(b)
	from.bakeBusy(b)
	for _, result := range must(from.Prefetch(b.Context(), api.PrefetchRequest{Template: busy}))(b) {
		if result.Error != nil {
			b.Fatal(result.Error)
		}
	}
	move := func(into figures, name string, size int) {
		sandbox := from.createBusy(b, size)
		sandbox.start(api.ExecRequest{Shell: noteGaps})
		sandbox.sh("until [ -e /run/gaps ]; do sleep 0.2; done; sleep 1; : >/run/gaps")
		into.add(name+"-drain-ms", timed(func() { must(from.drain(b, from))(b) }).Seconds()*1000)
		sandbox = sandbox.through(to)
		sandbox.awaitFetched()
		equal(b, "the node", sandbox.get().Node, to.id)
		var gaps []float64
		var sum float64
		for gap := range strings.FieldsSeq(sandbox.sh("sleep 1; cat /run/gaps")) {
			ms := must(strconv.ParseFloat(gap, 64))(b) / 1000
			gaps, sum = append(gaps, ms), sum+ms
		}
		b.Logf("%s stood still for %.0f ms", name, gaps)
		into.add(name+"-longest-ms", slices.Max(append(gaps, 0)))
		into.add(name+"-sum-ms", sum)
		sandbox.delete()
		check(b, from.Uncordon(b.Context(), from.id))
	}
	move(figures{}, "warming", mib)
	for range samples(b, 1) {
		move(all, "small", shrunk(b, 64*mib))
		move(all, "large", shrunk(b, 512*mib))
	}
	all.ratio("longest-large/small", "large-longest-ms", "small-longest-ms")
	all.ratio("sum-large/small", "large-sum-ms", "small-sum-ms")
	all.report(b)
}

// extraLayer has a file of 10 MiB, whose name is in the middle of a bulky image's.
func extraLayer() testimage.Layer {
	return testimage.Layer{testimage.File("bulk/0003-extra", randomText(1<<63, 10*mib))}
}

// BenchmarkLazyGrowth has the store's growth for a template of 200 MiB, and for that with a layer of
// 10 MiB more. Both include the template's memory.
func BenchmarkLazyGrowth(b *testing.B) {
	f, all := newFarFleet(b), figures{}
	m := f.join(b)
	build := func(name string, size int, more ...testimage.Layer) {
		before := f.storedBytes(b)
		m.bakeLayers(b, api.BuildRequest{Name: name}, bulkyImage(b, 1, size, more...))
		all.add(name+"-MiB", float64(f.storedBytes(b)-before)/mib)
	}
	build("first", shrunk(b, 200*mib))
	build("second", shrunk(b, 200*mib), extraLayer())
	all.ratio("second/first", "second-MiB", "first-MiB")
	all.report(b)
}
