package e2e

import (
	"crypto/md5"
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testimage"
)

// The template "ballast" has random bytes, with their checksums, in each of the files that can
// arrive lazily: its image, its private disk and its memory.
const (
	ballast     = "ballast"
	ballastSeed = 7
	ballastBulk = 48 * mib // in the image
)

// ballastScripts are in /bin. After a boot, fill finds its files on the disk, and leaves them. "fill all"
// takes all the memory but what the other two need.
var ballastScripts = map[string]string{
	"fill": `set -e
		put() { head -c $(($2 << 20)) /dev/urandom >$1; md5sum $1 >$1.md5; }
		[ -e /kept ] || { put /kept 12; put /churned 4; }
		put /dev/shm/churned 4
		sync; echo 3 >/proc/sys/vm/drop_caches; mount -o remount,size=100% /dev/shm
		room=$((($(cat /sys/fs/cgroup/memory.max) - $(cat /sys/fs/cgroup/memory.current)) >> 20))
		put /dev/shm/kept $([ -z "$1" ] && echo 20 || echo $((room - 5)))
		sync; echo 3 >/proc/sys/vm/drop_caches; touch /run/filled`,
	// It writes in place, over blocks that may not have arrived. A full guest has no room for a copy.
	"churn": `set -e -o pipefail
		overwrite() { tee /proc/self/fd/3 | dd of=$1 bs=64k iflag=fullblock conv=notrunc status=none; }
		for file in /churned /dev/shm/churned; do
			head -c $((4 << 20)) /dev/urandom | overwrite $file 3>&1 | md5sum | sed "s|-|$file|" >$file.md5
		done
		sync`,
	"verify": `sync; echo 3 >/proc/sys/vm/drop_caches
		cat /dev/shm/*.md5 /*.md5 | md5sum -c 2>&1 | awk '/: OK$/ { right++; next } 1; END { print right " are right" }'
		dmesg | grep -iE 'i/o error|fs error|corrupt|oops|bug:|segfault|bad page|out of memory|allocation failure'; true`,
}

// allRight is what verify prints.
var allRight = fmt.Sprint(4+ballastBulk/bulkFile, " are right")

func ballastLayer() (layer testimage.Layer) {
	var sums strings.Builder
	for i := range ballastBulk / bulkFile {
		file := bulkEntry(ballastSeed, i, bulkFile)
		fmt.Fprintf(&sums, "%x  /%s\n", md5.Sum([]byte(file.Body)), file.Header.Name)
	}
	for _, name := range []string{"fill", "churn", "verify"} {
		script := testimage.File("bin/"+name, "#!/bin/sh\n"+ballastScripts[name]+"\n")
		script.Header.Mode = 0o755
		layer = append(layer, script)
	}
	return append(layer, testimage.File("bulk.md5", sums.String()))
}

func (n *testNode) bakeBallast(t testing.TB, arguments ...string) *api.Template {
	t.Helper()
	request := api.BuildRequest{Name: ballast, Start: "fill " + strings.Join(arguments, " "), Ready: "test -e /run/filled"}
	return n.bakeLayers(t, request, bulkyImage(t, ballastSeed, ballastBulk, ballastLayer()))
}

var ofBallast = api.CreateRequest{Template: ballast}

// verify checks all of the ballast, past the guest's cache, and the kernel's log.
func (b box) verify() {
	b.t.Helper()
	b.expect("verify", allRight)
}

// startVerifying runs a script and then verify, in a way that outlasts the node.
func (b box) startVerifying(first string) (wantRight func()) {
	b.t.Helper()
	b.start(api.ExecRequest{Shell: "{ " + first + " || echo failed; verify; } >/run/verdict 2>&1; touch /run/verified"})
	return func() {
		b.t.Helper()
		b.expect("until [ -e /run/verified ]; do sleep 0.2; done; rm /run/verified; cat /run/verdict", allRight)
	}
}

// A lazyFleet has a store that can be slowed and taken down.
type lazyFleet struct {
	*meteredFleet
	link *storetest.Link
}

func newLazyFleet(t testing.TB) lazyFleet {
	t.Helper()
	f := lazyFleet{meteredFleet: &meteredFleet{testFleet: wireFleet(t)}}
	url, options, _ := someBucket(t)
	f.link = storetest.NewLink(options, 0)
	t.Cleanup(f.link.Close)
	f.meter, f.objects, f.proxy = f.link.Options, must(store.Open(url, options))(t), storetest.NewProxy(t, f.link.Options)
	f.offerBucket(t, url, f.proxy.Options)
	return f
}

// newBallastFleet has the template in its store, and no node that runs.
func newBallastFleet(t testing.TB, arguments ...string) (lazyFleet, *api.Template) {
	t.Helper()
	f := newLazyFleet(t)
	builder := f.join(t)
	defer builder.leave()
	return f, builder.bakeBallast(t, arguments...)
}

// Bandwidths that keep a fetch of the ballast under way: for the length of a start, for some seconds,
// and for as long as a test needs.
const (
	briskly  = 32 * mib
	slowly   = 8 * mib
	dripping = mib / 2
)

// throttle limits the store until lift is called or the test ends.
func (f lazyFleet) throttle(t testing.TB, bytesPerSecond int64) {
	f.link.LimitDownloads(bytesPerSecond)
	t.Cleanup(f.lift)
}

func (f lazyFleet) lift() {
	f.link.LimitDownloads(0)
	f.proxy.Up()
}

// wantFetching ends a test that would show nothing.
func (b box) wantFetching() box {
	b.t.Helper()
	if s := b.get(); s.Fetching == nil || s.Fetching.RemainingBytes <= 0 {
		b.t.Fatalf("%s is %s, and should lack some of its bytes: %+v %+v", b.ID, s.State, s.Fetching, s.Failure)
	}
	return b
}

// pins counts the snapshots by which a node keeps the packs that it is fetching.
func (m *member) pins(t testing.TB) int {
	t.Helper()
	return len(must(m.fleet.objects.List(t.Context(), m.pinPrefix()))(t))
}

func (m *member) pinPrefix() string { return "tenants/default/snapshots/pin-" + m.id + "-" }
