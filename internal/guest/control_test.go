package guest

import (
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

func (l *local) wake(t *testing.T, token string, w *guestv1.WakeRequest) error {
	request := connect.NewRequest(w)
	request.Header().Set(protocol.TokenHeader, token)
	_, err := l.rpc.Wake(t.Context(), request)
	return err
}

func TestTokens(t *testing.T) {
	l := newLocal(t)
	must(t, l.wake(t, "", &guestv1.WakeRequest{Token: "old"}))
	must(t, l.wake(t, "old", &guestv1.WakeRequest{Token: "new", User: "tester"}))
	must(t, l.wake(t, "old", &guestv1.WakeRequest{Token: "new", User: "tester", Env: map[string]string{"A": "b"}}))
	wantCode(t, "a stale token", l.wake(t, "old", &guestv1.WakeRequest{Token: "other"}), connect.CodeUnauthenticated)
	wantCode(t, "no token", l.wake(t, "", &guestv1.WakeRequest{}), connect.CodeUnauthenticated)
	wantCode(t, "a command", attempt(t, l.exec, "id", shell("true")).err, connect.CodeUnauthenticated)

	l.expect(t, 204, "", http.MethodGet, "/health", "")
	for _, route := range []string{"/envs", "/metrics", "/files?path=x", protocol.ArchiveRoute} {
		l.expect(t, 401, `"code":401`, http.MethodGet, route, "")
	}
	l.expect(t, 200, `{"A":"b"}`, http.MethodGet, "/envs", "", protocol.TokenHeader, "new")
	l.expect(t, 200, `"mem_total_mib":`, http.MethodGet, "/metrics", "", protocol.TokenHeader, "new")
	l.expect(t, 401, `"code":401`, http.MethodPost, "/files?path=x&signature=v1_", "")
}

func TestAStartWaitsForTheThawAndGetsTheNewDefaults(t *testing.T) {
	l := newLocal(t)
	run(t, l.exec, shell("true"))
	_, err := l.rpc.Quiesce(t.Context(), connect.NewRequest(&guestv1.QuiesceRequest{Template: true}))
	must(t, err)
	c := shell("echo $A $B $USER; pwd")
	c.Env = map[string]string{"B": "command"}
	result := make(chan transcript)
	go func() { result <- attempt(t, l.exec, "id", c) }()
	l.expect(t, 204, "", http.MethodGet, "/health", "")
	equal(t, "processes while frozen", len(l.commands.List()), 0)

	must(t, l.wake(t, "", &guestv1.WakeRequest{
		UnixNanos: 1, Entropy: []byte{1}, BootId: "id", Hostname: "box",
		User: "tester", Workdir: l.home + "/new/dir", Env: map[string]string{"A": "sandbox", "B": "sandbox"},
	}))
	equal(t, "output", (<-result).stdout, "sandbox command tester\n"+l.home+"/new/dir\n")
	equal(t, "steps", strings.Join(l.noted.steps, ", "), "sync, clock, entropy, boot id, host name")
}

func TestACorrectionFromBeforeAWakeIsDropped(t *testing.T) {
	l := newLocal(t)
	must(t, l.wake(t, "", &guestv1.WakeRequest{Stamp: 2}))
	for stamp := range int64(3) {
		response, err := l.rpc.Clock(t.Context(), connect.NewRequest(&guestv1.ClockRequest{AdjustNanos: 10 + stamp, WakeStamp: stamp}))
		must(t, err)
		equal(t, "the stamp", response.Msg.WakeStamp, 2)
	}
	equal(t, "steps", strings.Join(l.noted.steps, ", "), "adjust 12ns")
}

func TestWakeAfterARestore(t *testing.T) {
	l := newLocal(t)
	stream, err := l.exec.Start(t.Context(), connect.NewRequest(&guestv1.StartRequest{Id: "id", Command: shell("sleep 600"), Attach: true}))
	must(t, err)
	stream.Receive()
	must(t, l.wake(t, "", &guestv1.WakeRequest{Restored: true, User: "ghost", Workdir: l.home + "/dir"}))
	if collect(stream, nil).err == nil {
		t.Error("the old stream ended without an error")
	}
	if _, ended := l.commands.Get("id").Exit(); ended {
		t.Error("the process ended with its connection")
	}
	if err := attempt(t, l.exec, "next", shell("true")).err; err == nil || !strings.Contains(err.Error(), `unknown user "ghost"`) {
		t.Errorf("with a missing default user: %v", err)
	}
	wantCode(t, "a bad host name", l.wake(t, "", &guestv1.WakeRequest{Hostname: "a\nb"}), connect.CodeInvalidArgument)
}

// The node punches holes in a frozen disk, and any call may be held up on its way.
func TestTheDiskIsFrozenOnlyBetweenAFreezeAndItsWake(t *testing.T) {
	l := newLocal(t)
	freeze := func(stamp int64) error {
		_, err := l.rpc.FreezeDisk(t.Context(), connect.NewRequest(&guestv1.FreezeDiskRequest{WakeStamp: stamp}))
		return err
	}
	must(t, l.wake(t, "", &guestv1.WakeRequest{Stamp: 20}))
	must(t, freeze(20))
	must(t, freeze(20))
	wantCode(t, "a late Wake", l.wake(t, "", &guestv1.WakeRequest{Stamp: 10}), connect.CodeAborted)
	equal(t, "steps", strings.Join(l.noted.steps, ", "), "sync, freeze, sync")

	for name, wake := range map[string]*guestv1.WakeRequest{
		"the next Wake":             {Stamp: 30, Hostname: "box"},
		"a restore on another host": {Stamp: 5, Hostname: "box", Restored: true},
		"a Wake of release 1":       {Hostname: "box"},
	} {
		must(t, l.wake(t, "", &guestv1.WakeRequest{Stamp: 20}))
		l.noted.steps = nil
		must(t, freeze(20))
		must(t, l.wake(t, "", wake))
		wantCode(t, "a late freeze after "+name, freeze(20), connect.CodeAborted)
		equal(t, "steps with "+name, strings.Join(l.noted.steps, ", "), "sync, freeze, thaw, host name, sync")
	}
}

// Every page of the agent stays in every guest's memory, and every init
// function runs at each boot.
func TestImportsStayLight(t *testing.T) {
	list, err := exec.Command("go", "list", "-deps", "-f", "{{.ImportPath}}:{{.Standard}}", "github.com/kilnvm/kiln/cmd/kiln-guest").Output()
	must(t, err)
	within := func(path string, trees ...string) bool {
		for _, tree := range trees {
			if strings.HasPrefix(path+"/", tree+"/") {
				return true
			}
		}
		return false
	}
	for line := range strings.FieldsSeq(string(list)) {
		path, standard, _ := strings.Cut(line, ":")
		// Templates keep the linker from dropping unused methods, and os/exec
		// would wait for children behind the process table's back.
		if within(path, "text/template", "html/template", "os/exec", "debug", "testing") ||
			standard != "true" && !within(path, "connectrpc.com/connect", "google.golang.org/protobuf", "golang.org/x/sys", "github.com/kilnvm/kiln/internal/sparse",
				// SFTP and Java's key stores add half a megabyte, since the linker drops most of these.
				"github.com/pkg/sftp", "github.com/kr/fs", "golang.org/x/crypto", "github.com/pavlo-v-chernykh/keystore-go", "software.sslmate.com/src/go-pkcs12",
				"github.com/kilnvm/kiln/internal/guest", "github.com/kilnvm/kiln/cmd/kiln-guest") {
			t.Errorf("kiln-guest imports %s", path)
		}
	}
}
