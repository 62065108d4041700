package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// A resume from a standby must differ from a restore in nothing but its speed.
func TestAResumeFromAStandbyIsLikeARestore(t *testing.T) {
	testenv.Slow(t)
	w := newWorld(t)
	ended := make(chan struct{}, 8)
	go acceptEach(w.listen(t, "203.0.113.10:7000"), func(conn net.Conn) {
		fmt.Fprintln(conn, "hello")
		_, _ = io.Copy(io.Discard, conn)
		ended <- struct{}{}
	})
	serveWitness(w.listen(t, "203.0.113.10:80"), "A")
	w.resolve("a.test", "203.0.113.10")
	n := w.newNode(t, "[pool]\nslots = 1\nbase_min = 0\nbase_max = 0\n")
	n.start(t)
	n.publishBusybox(t)
	b := n.create(t, allowing("a.test:80", "a.test:7000"))
	b.start(api.ExecRequest{Shell: "mkfifo /tmp/silent; exec 3<>/tmp/silent; while :; do nc -l -p 9000 -e cat; done"})

	for round, restored := range []bool{false, true, false, false, true} {
		file := fmt.Sprint("/dev/shm/f", round)
		sums := b.sh("head -c 1000000 /dev/urandom >" + file + "; cp " + file + " /; md5sum /f? /dev/shm/f?")
		b.start(api.ExecRequest{Shell: fmt.Sprintf("nc a.test 7000 <>/tmp/silent >/tmp/heard%d; echo over >>/tmp/heard%[1]d", round)})
		b.sh(fmt.Sprintf("until grep -q hello /tmp/heard%d; do sleep 0.1; done", round))
		var inbound net.Conn
		eventually(t, func() (err error) {
			inbound, err = n.Dial(t.Context(), b.ID, 9000)
			return err
		})
		fmt.Fprintln(inbound, "echo")
		equal(t, "the echo", must(bufio.NewReader(inbound).ReadString('\n'))(t), "echo\n")
		call := make(chan error)
		go func() { call <- failure(b.exec(api.ExecRequest{Shell: "touch /tmp/called; sleep 9999"})) }()
		b.sh("until rm /tmp/called 2>/dev/null; do sleep 0.1; done")

		before := n.vmPIDs()
		b.pause(api.PauseRequest{})
		if restored {
			check(t, n.DropCache(t.Context(), b.ID))
		}
		wantError(t, <-call, api.CodeSandboxPaused)
		_, _ = io.Copy(io.Discard, inbound)
		check(t, inbound.Close())
		<-ended
		equal(t, "the memory that is promised", must(n.Node(t.Context()))(t).Capacity.Memory.Reserved, 0)

		resumed := b.resume()
		equal(t, "how it started", resumed.StartedFrom, api.StartedFromSnapshot)
		equal(t, "whether it was restored, by "+resumed.Phases, strings.Contains(resumed.Phases, "disks"), restored)
		equal(t, "whether its VMM is the same", slices.Equal(n.vmPIDs(), before), !restored)
		b.sh(fmt.Sprintf("until grep -q over /tmp/heard%d; do sleep 0.1; done", round))
		b.expect("md5sum /f? /dev/shm/f?", sums)
		b.expect("wget -qO- http://a.test/", "A serves a.test")
		wantText(t, b.sh(askSite("203.0.113.20", "b.test")), "does not allow")
	}
}
