// Package node is the agent that makes a server a sandbox host, as a value that a
// program or a test can start.
package node

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"runtime/debug"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/httpapi"
)

// stopGrace is how long Close lets pauses and other changes finish.
const stopGrace = 30 * time.Second

// A Node is a running agent.
type Node struct {
	*parts
	url    string
	server *http.Server
	done   chan error

	stopping   context.CancelFunc
	background sync.WaitGroup
	// requests is held for reading by each request. The HTTP server can give up
	// waiting for its handlers, and the parts must not close under them.
	requests sync.RWMutex

	closing sync.Once
	undo    undo.Stack
}

// Start adopts what an earlier node left in config.DataDir, and serves the API. ctx
// bounds only the start.
func Start(ctx context.Context, config Config, log *slog.Logger) (_ *Node, err error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	if config.DataDir, err = filepath.Abs(config.DataDir); err != nil {
		return nil, err
	}
	n := &Node{done: make(chan error, 1)}
	var u undo.Stack
	defer u.Run()

	var secure *tls.Config
	if config.TLS.Certificate != "" {
		if secure, err = reloadingTLS(config.TLS, log); err != nil {
			return nil, err
		}
	}
	if n.parts, err = openParts(ctx, &u, config, log); err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address with --listen", err)
	}
	u.Push(func() { _ = listener.Close() })
	address := listener.Addr().(*net.TCPAddr)
	if n.url, err = announce(&u, config, address, secure); err != nil {
		return nil, err
	}
	if secure == nil && !address.IP.IsLoopback() {
		n.host.Warnings = append(n.host.Warnings, "the API is open beyond this host without TLS, so keys travel in the clear; set [tls]")
	}
	n.serve(listener, secure, log)
	n.undo, u = u, undo.Stack{}

	for _, warning := range n.host.Warnings {
		log.Warn(warning)
	}
	platform := n.host.Driver.Platform()
	log.Info("node ready", "url", n.url, "node", n.db.NodeID, "vmm", platform.VMM, "vmm_version", platform.Version,
		"data_dir", config.DataDir, "adopted", n.sandboxes.Count()[api.StateRunning])
	return n, nil
}

func (n *Node) serve(listener net.Listener, secure *tls.Config, log *slog.Logger) {
	var stopping context.Context
	stopping, n.stopping = context.WithCancel(context.Background())
	routes := httpapi.New(httpapi.Config{DB: n.db, Sandboxes: n.sandboxes, Catalog: n.catalog, Describe: n.describe, Log: log, Stopping: stopping})
	n.server = &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !n.requests.TryRLock() {
				panic(http.ErrAbortHandler)
			}
			defer n.requests.RUnlock()
			routes.ServeHTTP(w, r)
		}),
		TLSConfig:         secure,
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       5 * time.Minute,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	n.background.Go(func() { n.catalog.Refresh(stopping) })
	n.background.Go(func() {
		var err error
		if secure != nil {
			err = n.server.ServeTLS(listener, "", "")
		} else {
			err = n.server.Serve(listener)
		}
		if !errors.Is(err, http.ErrServerClosed) {
			n.done <- err
		}
	})
}

// URL is where a client on this host reaches the node.
func (n *Node) URL() string { return n.url }

// Done yields an error if the node can no longer serve. Close must still be called.
func (n *Node) Done() <-chan error { return n.done }

// Close stops the agent. Its sandboxes go on running, for the next node to adopt.
func (n *Node) Close() (err error) {
	n.closing.Do(func() {
		n.stopping()
		ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
		defer cancel()
		if n.server.Shutdown(ctx) != nil {
			n.sandboxes.Interrupt()
			err = n.server.Close()
		}
		n.requests.Lock()
		n.background.Wait()
		n.undo.Run()
	})
	return err
}

func (n *Node) describe() api.Node {
	return api.Node{
		ID: n.db.NodeID, Version: Version(), Platform: api.Platform(n.host.Driver.Platform()), Warnings: n.host.Warnings,
		Capacity: n.gate.Capacity(), Sandboxes: n.sandboxes.Count(), Refused: n.gate.Refused(),
	}
}

// Version is this build's version, as the Go toolchain recorded it.
func Version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
