package guest

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testimage"
)

// TestBootedGuest covers what only PID 1 of a real guest does.
func TestBootedGuest(t *testing.T) {
	host := vmmtest.NewHost(t)
	vm := host.Boot(t, vmmtest.Shape, testimage.New(vmmtest.BusyboxLayer(t), testimage.Layer{
		// All that the agent needs is something else here.
		testimage.Symlink("proc", "/bin"), testimage.File("dev", ""), testimage.Symlink("run", "/nowhere"),
		testimage.File("var", ""), testimage.Symlink("tmp", "tmp"), testimage.FIFO("sys"),
		testimage.Dir("etc"), testimage.Dir("etc/hosts"), testimage.Symlink("etc/resolv.conf", "/bin/busybox"),
		testimage.File("etc/passwd", "ann:x:1000:100::/home/ann:/bin/sh\n"), testimage.File("etc/group", "extra:x:7:ann\n"),
		testimage.Dir("old"), testimage.File("old/a", ""), testimage.Hardlink("old/b", "old/a"),
	}).Layout(t))
	expect := func(t *testing.T, vm *microvm.VM, script, want string) {
		t.Helper()
		equal(t, script, strings.Join(strings.Fields(vmmtest.Shell(t, vm, script)), " "), want)
	}

	t.Run("system", func(t *testing.T) {
		expect(t, vm, "stat -c %a /tmp /dev/shm; cat /etc/resolv.conf; hostname -i", "1777 1777 nameserver 169.254.1.1 127.0.1.1")
		expect(t, vm, "mv /old /new; echo linked >/new/a; cat /new/b; grep -c '/var/lib/[a-z]* ext4' /proc/mounts", "linked 3")
		expect(t, vm, "ls /sys/class/net; ip route | grep default; netstat -ltn | grep -c :; :",
			"eth0 lo default via 169.254.1.1 dev eth0 0")
		expect(t, vm, "for ns in /proc/1/task/*/ns/net /proc/self/ns/net; do readlink $ns; done | sort -u | wc -l; ls /proc/self/fd", "1 0 1 2 3")
		expect(t, vm, "unshare -Urpf --mount-proc sh -c 'echo $$'", "1")
		expect(t, vm, "for s in HUP INT QUIT TERM ABRT SEGV USR1; do kill -$s 1; done; echo alive", "alive")
		ignored := run(t, vm.Exec, &guestv1.Command{Argv: []string{"grep", "SigIgn", "/proc/self/status"}})
		equal(t, "ignored signals", ignored.stdout, "SigIgn:\t0000000000000000\n")
	})

	t.Run("users", func(t *testing.T) {
		for user, want := range map[string]string{"ann": "1000 100 7 /home/ann /", "5:6": "5 6 / /"} {
			c := shell("echo $(id -u) $(id -G) $HOME $PWD >/dev/stdout")
			c.User = user
			equal(t, user, run(t, vm.Exec, c).stdout, want+"\n")
			c.Terminal = &guestv1.TerminalSize{}
			equal(t, user, run(t, vm.Exec, c).stdout, want+"\r\n")
		}
	})

	t.Run("groups", func(t *testing.T) {
		timed := shell("setsid sleep 600 & wait")
		timed.TimeoutMillis = 1000
		equal(t, "timed out", run(t, vm.Exec, timed).exit.TimedOut, true)
		killGroup(t, vm.Exec, run(t, vm.Exec, shell("setsid sleep 600 &")).process.Id)
		eventually(t, "the orphans are reaped and their cgroups gone", func() bool {
			// What remains is this command's cgroup and perhaps a spare one.
			return vmmtest.Shell(t, vm, "sleep 0.2; pidof sleep; [ $(ls -d /sys/fs/cgroup/command-* | wc -l) -le 2 ] && echo clean; :") == "clean"
		})
	})

	t.Run("a start while frozen", func(t *testing.T) {
		control := guestv1connect.NewControlClient(vm, microvm.AgentURL)
		_, err := control.Quiesce(t.Context(), connect.NewRequest(&guestv1.QuiesceRequest{}))
		must(t, err)
		result := make(chan transcript)
		go func() { result <- attempt(t, vm.Exec, "frozen", shell("echo thawed")) }()
		for range 10 {
			_, err := vm.Exec.Get(t.Context(), connect.NewRequest(&guestv1.GetRequest{Id: "frozen"}))
			wantCode(t, "before the thaw", err, connect.CodeNotFound)
		}
		must(t, vm.Resume(t.Context()))
		equal(t, "output", (<-result).stdout, "thawed\n")
	})

	t.Run("restore", func(t *testing.T) {
		// The frames for this neighbour go to an address that nothing has.
		vmmtest.Shell(t, vm, "arp -s 169.254.1.77 02:00:00:00:00:77; echo 10.0.0.1 mine >>/etc/hosts")
		outside := detach(t, vm.Exec, shell("nc 169.254.1.77 9"))
		detach(t, vm.Exec, shell("sleep 600 | nc -l -p 7000"))
		detach(t, vm.Exec, shell("until netstat -ltn | grep -q 7000; do :; done; sleep 600 | nc 127.0.0.1 7000"))
		eventually(t, "the connections are there", func() bool {
			return vmmtest.Shell(t, vm, "netstat -tn | grep -c -e SYN_SENT -e ESTABLISHED; :") == "3"
		})
		const identity = "cat /proc/sys/kernel/random/boot_id /etc/hostname"
		before := strings.Fields(vmmtest.Shell(t, vm, identity))
		clone := host.Restore(t, host.Capture(t, vm))
		if after := strings.Fields(vmmtest.Shell(t, clone, identity)); after[0] == before[0] || after[1] == before[1] {
			t.Errorf("the clone is %v, and its source %v", after, before)
		}
		if got := output(t, clone.Exec, outside, 0, true); !strings.Contains(got.stderr, "abort") {
			t.Errorf("the connection to the outside: %+v", got)
		}
		expect(t, clone, "netstat -tn | grep -c ESTABLISHED; grep -c -e mine -e $(hostname) /etc/hosts", "2 2")
	})

	t.Run("a full disk", func(t *testing.T) {
		vmmtest.Shell(t, vm, "mkdir /fill; i=0; for size in 67108864 1048576 4096; do while fallocate -l $size /fill/$((i+=1)); do :; done; done; :")
		response, err := vm.Request(t.Context(), http.MethodPost, protocol.FilesRoute, url.Values{"path": {"/big"}}, strings.NewReader(strings.Repeat("x", 1<<20)))
		must(t, err)
		response.Body.Close()
		equal(t, "status", response.StatusCode, http.StatusInsufficientStorage)
		expect(t, host.Restore(t, host.Capture(t, vm)), "[ $(hostname) = $(cat /etc/hostname) ] && [ ! -e /big ] && echo ok", "ok")
	})
}
