package e2e

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

const mib = 1 << 20

// A meteredFleet reaches its bucket through a link that counts. Its nodes come and go, so that
// each start can be on one that has nothing, and no peer to ask.
type meteredFleet struct {
	*testFleet
	meter  store.S3Options // the link's
	config string          // of each node
}

// someBucket gives an empty store. In the lab, the server is outside and behind a far link.
func someBucket(t testing.TB) (url string, options store.S3Options, far bool) {
	t.Helper()
	if outside := os.Getenv("KILN_TEST_BUCKET"); outside != "" {
		check(t, json.Unmarshal([]byte(outside), &options))
		return "s3://" + storetest.Bucket + "/" + strings.ToLower(rand.Text()), options, true
	}
	notInLab(t, "a bucket, unless RUN has the word Lazy")
	url, options = storetest.S3(t)
	return url, options, false
}

func (f *meteredFleet) traffic(t testing.TB) storetest.Traffic {
	t.Helper()
	return storetest.TrafficOf(t, f.meter)
}

// join starts a node that has nothing.
func (f *meteredFleet) join(t testing.TB) *member {
	t.Helper()
	return f.launch(t, f.add(t, f.config))
}

// joinRelease1 is join for a node of release 1.
func (f *meteredFleet) joinRelease1(t testing.TB) *member {
	t.Helper()
	m := f.add(t, f.config)
	m.useRelease1(t)
	return f.launch(t, m)
}

func (f *meteredFleet) launch(t testing.TB, m *member) *member {
	t.Helper()
	m.start(t)
	f.awaitMembers(t)
	m.awaitSpares(t)
	return m
}

// leave stops the node cleanly, so that the others know that it has gone.
func (m *member) leave() { m.stop(syscall.SIGTERM) }

// createHere makes a sandbox on this very node, and leaves its deletion to the caller.
func (m *member) createHere(t testing.TB, request api.CreateRequest) box {
	t.Helper()
	request.Placement.Node = m.id
	return box{*must(m.CreateSandbox(t.Context(), request))(t), m.testNode, t}
}

// resumeHere moves a stored sandbox to this node.
func (m *member) resumeHere(t testing.TB, b box) box {
	t.Helper()
	return box{*must(m.OnNode(m.id).Resume(t.Context(), b.ID, api.ResumeRequest{}))(t), m.testNode, t}
}

// awaitFetched waits until a running sandbox no longer needs the store.
func (b box) awaitFetched() {
	b.t.Helper()
	eventually(b.t, func() error {
		s := b.get()
		if s.State != api.StateRunning {
			b.t.Fatalf("%s is %s: %+v", b.ID, s.State, s.Failure)
		}
		return unless(s.Fetching == nil, fmt.Sprintf("%s is still fetching: %+v", b.ID, s.Fetching))
	})
}

// storedBytes is the size of all packs and manifests.
func (f *testFleet) storedBytes(t testing.TB) (total int64) {
	t.Helper()
	for _, object := range must(f.objects.List(t.Context(), "tenants/default/data/"))(t) {
		total += object.Size
	}
	return total
}

// pagers finds those that this run of the node has started.
func (n *testNode) pagers() (pids []int) {
	files, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, file := range files {
		status, _ := os.ReadFile(file)
		pid, _ := strconv.Atoi(strings.Split(file, "/")[2])
		if strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", n.process.Process.Pid)) && isPager(pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}

// isPager is false once the process has ended.
func isPager(pid int) bool {
	args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.HasPrefix(string(args), "kiln-pager\x00")
}
