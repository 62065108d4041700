// Package guest is the agent of every sandbox. It boots the
// system and serves the node: Control and Exec here, envd's protocol in package
// envd. It needs nothing from the image, and its imports are kept light because
// all of it stays in every guest's memory.
package guest

import (
	"crypto/subtle"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/builder"
	"github.com/kilnvm/kiln/internal/guest/command"
	"github.com/kilnvm/kiln/internal/guest/envd"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
	"github.com/kilnvm/kiln/internal/guest/sysinit"
	"github.com/kilnvm/kiln/internal/guest/volumes"
)

// maxMessageSize bounds one RPC request. File contents do not travel in these.
const maxMessageSize = 8 << 20

// Run boots the guest and serves the node. It never returns, and must be called
// only by PID 1 of a guest, or by the child that sysinit starts.
func Run() {
	log.SetFlags(0)
	log.SetPrefix("kiln-guest: ")
	tuneRuntime()
	// The runtime would exit on these, and the kernel panics when PID 1 exits.
	// They are caught and dropped, since children would inherit an Ignore.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP,
		unix.SIGABRT, unix.SIGBUS, unix.SIGFPE, unix.SIGSEGV, unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGSYS)

	m, err := sysinit.Boot()
	if err != nil {
		sysinit.Fatal(err)
	}
	accounts := account.Open("/etc")
	commands := command.NewTable(command.Config{Accounts: accounts, OutputMemory: m.OutputMemory, Workload: m.Workload, BeforeStart: newNewcomers().look})
	a := newAgent(m, accounts, commands)
	a.volumes.System = m
	a.addresses = append(a.addresses, netip.MustParseAddr(protocol.WorkloadLink.GuestIP))
	go a.serveEnv(protocol.EnvSocket)
	fmt.Println(protocol.ReadyLine)
	err = a.server().Serve(m.Listener)
	sysinit.Fatal(fmt.Errorf("serve the control link: %w", err))
}

type agent struct {
	system   system
	accounts *account.DB
	commands *command.Table
	spool    *envd.Spool
	volumes  volumes.Set
	conns    conns
	token    atomic.Pointer[string] // empty admits everyone
	// addresses are where the workload's ports are looked for.
	addresses []netip.Addr

	warm sync.Once // a template's clones would only dirty pages by doing it again

	resizing sync.Mutex

	control    sync.Mutex // keeps Wake apart from what it undoes, and guards the rest
	wakeStamp  int64      // of the last Wake
	diskFrozen bool
	sleepy     bool // PrepareSleep has come since the last Wake
}

func newAgent(s system, accounts *account.DB, commands *command.Table) *agent {
	a := &agent{system: s, accounts: accounts, commands: commands, spool: envd.NewSpool(s.Scratch)}
	a.addresses = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	a.token.Store(new(string))
	return a
}

func (a *agent) server() *http.Server {
	options := connect.WithHandlerOptions(
		connect.WithReadMaxBytes(maxMessageSize),
		// The link is a copy in memory, so compression only costs.
		connect.WithCompression("gzip", nil, nil),
	)
	mux := http.NewServeMux()
	mux.Handle(guestv1connect.NewControlHandler(a, options))
	mux.Handle(guestv1connect.NewExecHandler(execService{a.commands}, options))
	mux.HandleFunc("GET "+protocol.DialRoute, a.dial)
	mux.HandleFunc(protocol.BuildRoute, builder.Serve)
	envd.Register(mux, a.accounts, a.commands, a.spool, options)
	// There are no timeouts: streams are unbounded, and the only peer is the node.
	return &http.Server{Handler: a.authorize(mux), ConnContext: a.conns.add, ConnState: a.conns.observe}
}

func (a *agent) admits(token string) bool {
	current := *a.token.Load()
	return current == "" || subtle.ConstantTimeCompare([]byte(token), []byte(current)) == 1
}

var errToken = errors.New("the " + protocol.TokenHeader + " header is missing or wrong")

func errBadToken() error { return connect.NewError(connect.CodeUnauthenticated, errToken) }

func (a *agent) authorize(next http.Handler) http.Handler {
	rpcErrors := connect.NewErrorWriter()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch path := r.URL.Path; {
		case a.admits(r.Header.Get(protocol.TokenHeader)), path == protocol.HealthRoute,
			path == guestv1connect.ControlWakeProcedure: // which checks for itself
			next.ServeHTTP(w, r)
		case r.Method == http.MethodPost && path != protocol.FilesRoute && path != protocol.EntryRoute: // every other POST is an RPC
			_ = rpcErrors.Write(w, r, errBadToken())
		default:
			envd.WriteError(w, http.StatusUnauthorized, errToken)
		}
	})
}
