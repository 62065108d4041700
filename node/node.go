// Package node is the agent that makes a server a sandbox host, as a value that a
// program or a test can start.
package node

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/httpapi"
	"github.com/kilnvm/kiln/node/internal/httpapi/console"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
	"github.com/kilnvm/kiln/node/internal/observe/requestid"
)

// stopGrace is how long Close lets pauses and other changes finish.
const stopGrace = 30 * time.Second

// A Node is a running agent.
type Node struct {
	*parts
	url     string
	servers map[*trackedListener]*http.Server
	inbound *inbound.Guard
	done    chan error

	stopping   context.CancelFunc
	background sync.WaitGroup
	// requests is held for reading by each request. The HTTP server can give up
	// waiting for its handlers, and the parts must not close under them.
	requests sync.RWMutex

	closing sync.Once
}

// Start adopts what an earlier node left in config.DataDir, and serves the API. ctx
// bounds only the start.
func Start(ctx context.Context, config Config, log *slog.Logger) (_ *Node, err error) {
	if err := config.checkAll(); err != nil {
		return nil, err
	}
	if config.DataDir, err = filepath.Abs(config.DataDir); err != nil {
		return nil, err
	}
	config.keepFleetOfOne()
	if err := config.resolveAddresses(); err != nil {
		return nil, err
	}
	if err := config.checkPlainHTTP(); err != nil {
		return nil, err
	}
	if config.Now == nil {
		config.Now = time.Now
	}
	log = requestid.Logging(log)
	n := &Node{parts: &parts{config: config, log: log}, servers: map[*trackedListener]*http.Server{}, done: make(chan error, 1)}
	var u undo.Stack
	defer u.Run()
	u.Push(n.undo.Run)

	if n.descriptors, err = openFileLimit(); err != nil {
		return nil, err
	}
	n.inbound = inbound.NewGuard(n.descriptors.inbound())

	var secure *tls.Config
	if config.TLS.Certificate != "" {
		if secure, err = reloadingTLS(config.TLS, log); err != nil {
			return nil, err
		}
	}
	if err := config.checkEncrypted(); err != nil {
		return nil, err
	}
	if err := n.open(ctx); err != nil {
		return nil, err
	}
	listeners, err := listen(&n.undo, config)
	if err != nil {
		return nil, err
	}
	if n.url, err = announce(&n.undo, config, listeners.forOperators(), secure); err != nil {
		return nil, err
	}
	n.serve(listeners, secure)
	u.Keep()

	for _, warning := range n.warnings() {
		log.Warn(warning)
	}
	platform := n.host.Driver.Platform()
	log.Info("node ready", "url", n.url, "listen", addressOf(listeners.main), "ingress", listeners.forPorts(),
		"node", n.db.NodeID, "vmm", platform.VMM, "vmm_version", platform.Version,
		"data_dir", config.DataDir, "adopted", n.sandboxes.Directory.Count("")[api.StateRunning])
	return n, nil
}

func (n *Node) serve(l listeners, secure *tls.Config) {
	var stopping context.Context
	stopping, n.stopping = context.WithCancel(context.Background())
	routes := httpapi.New(httpapi.Config{
		DB: n.db, Sandboxes: n.sandboxes.Manager, Directory: n.sandboxes.Directory, Volumes: n.sandboxes.Volumes, Ready: n.sandboxes.Maintenance.Ready,
		Pools: n.pools, Secrets: n.secrets, Egress: n.egress, Catalog: n.catalog, Tenants: n.tenants, Usage: n.usage, Describe: n.describe, Refusals: &n.refusals, Log: n.log, Stopping: stopping,
		Appliance: n.appliance, Metrics: n.metrics, Audit: n.audit, Recent: n.recent, Fleet: n.fleet, Rewrap: n.upkeep.Rewrap,
		Issuer: n.issuer, SignOn: n.signOn, Webhooks: n.webhooks,
		PortURL: func(id string) string { return n.config.Ingress.portURL(id, l.forPorts(), secure != nil) },
		Ports:   n.config.Ingress.describe(l, secure != nil),
	})
	n.metrics.Watch(n.measure)
	dialect := e2b.New(e2b.Config{
		Domain: routes.Ports.Domain, DefaultDisk: n.config.Sandbox.size().DiskBytes, WaitForRoom: n.config.Sandbox.waitForRoom(),
		Builds: n.recent.Builds, Uploads: n.uploads, AdmitWrite: n.gate.AdmitWrite, Stopping: stopping, Log: n.log,
		VolumeSecret: n.sandboxes.Volumes.Secret,
		TenantMade:   func(tenant string) time.Time { return n.tenants.Record(tenant).CreatedAt },
	})
	dialect.Resume(routes)
	n.background.Go(dialect.Run)
	ports := n.newIngress(stopping)
	n.background.Go(func() { n.takeUpWork(stopping) })
	if n.cluster != nil {
		dialect.Join(n.fleet, routes)
		n.serveFleet(stopping, ports)
		n.report(stopping)
	}

	main := console.Beside(dialect.Beside(routes))
	if l.operator != nil {
		n.serveOn(l.operator, ports.RefusePorts(main), secure)
		main = console.Beside(dialect.Beside(routes.ForTenants()))
	}
	if l.ingress != nil {
		n.serveOn(l.ingress, ports.Before(nil), secure)
		n.serveOn(l.main, ports.RefusePorts(main), secure)
	} else {
		n.serveOn(l.main, ports.Before(main), secure)
	}
}

func (n *Node) serveOn(listener net.Listener, handler http.Handler, secure *tls.Config) {
	d := &trackedListener{listener: listener, closed: make(chan struct{}), fresh: map[net.Conn]bool{}}
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !n.requests.TryRLock() {
				panic(http.ErrAbortHandler)
			}
			defer n.requests.RUnlock()
			handler.ServeHTTP(w, r)
		}),
		TLSConfig:         secure.Clone(), // which the server changes
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       5 * time.Minute,
		ConnState:         d.track,
		BaseContext:       func(net.Listener) context.Context { return n.traced },
		ConnContext:       httpapi.NoteConnection,
		ErrorLog:          slog.NewLogLogger(n.log.Handler(), slog.LevelWarn),
	}
	n.inbound.Watch(server)
	n.servers[d] = server
	n.background.Go(func() {
		defer close(d.closed)
		var err error
		if secure != nil {
			err = server.ServeTLS(listener, "", "")
		} else {
			err = server.Serve(listener)
		}
		if !errors.Is(err, net.ErrClosed) {
			select {
			case n.done <- err:
			default:
			}
		}
	})
}

// URL is where a client on this host reaches the node with an operator's key.
func (n *Node) URL() string { return n.url }

// Done yields an error if the node can no longer serve. Close must still be called.
func (n *Node) Done() <-chan error { return n.done }

// Close stops the agent. Its sandboxes go on running, for the next node to adopt.
func (n *Node) Close() error { return n.close(func() error { return nil }) }

// close calls last when no request is left, and the parts are still open.
func (n *Node) close(last func() error) (err error) {
	n.closing.Do(func() {
		for d := range n.servers {
			d.close()
		}
		n.stopping()
		n.queue.Stop()
		n.inbound.Stop()
		ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
		defer cancel()
		var servers errgroup.Group
		for _, server := range n.servers {
			servers.Go(func() error {
				if server.Shutdown(ctx) == nil {
					return nil
				}
				n.sandboxes.Interrupt()
				return server.Close()
			})
		}
		err = servers.Wait()
		// The servers know nothing of hijacked connections. Those end with stopping.
		n.requests.Lock()
		n.background.Wait()
		err = errors.Join(err, last())
		n.undo.Run()
	})
	return err
}

func (n *Node) describe() api.Node {
	var spares api.Spares
	spares.Ready, spares.Target = n.host.Spares()
	return api.Node{
		ID: n.db.NodeID, Version: Version(), Platform: api.Platform(n.host.Driver.Platform()), Restorable: n.host.Restorable(),
		Warnings:     n.warnings(),
		Acceleration: n.host.Acceleration, Spares: spares, Hardware: *n.hardware.Load(),
		Capacity: n.gate.Capacity(), Sandboxes: n.sandboxes.Directory.Count(""), Asleep: n.sandboxes.Directory.Asleep(""), Refused: n.refusals.ByCode(), Waiting: n.queue.Len(),
	}
}

// Version is this build's version, as the Go toolchain recorded it.
func Version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
