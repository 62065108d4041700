package node

import (
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A farSocket is on loopback, and claims to be on every address, as systemd's may be.
type farSocket struct{ net.Listener }

func (s farSocket) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv6unspecified, Port: 7070} }

// exposures are the ways in which a node comes to listen beyond loopback, by what its refusal names.
func exposures(t *testing.T) map[string]func(*Config) {
	return map[string]func(*Config){
		"listen (:0)":                func(c *Config) { c.Listen = ":0" },
		"listen (192.0.2.1:7070)":    func(c *Config) { c.Listen = "192.0.2.1:7070" },
		"operator_listen ([::]:0)":   func(c *Config) { c.OperatorListen = "[::]:0" },
		"ingress.listen (0.0.0.0:0)": func(c *Config) { c.Ingress.Listen = "0.0.0.0:0" },
		"systemd's socket ([::]:7070)": func(c *Config) {
			socket, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _ = socket.Close() })
			c.Listen, c.Sockets = DefaultConfig().Listen, []net.Listener{farSocket{socket}}
		},
	}
}

// failedStart starts a node that has no Firecracker. Nor has it a guest agent, which it
// misses only after it has chosen its VMM, and before it listens.
func failedStart(t *testing.T, edits ...func(*Config)) (dataDir, reason string) {
	t.Helper()
	config, dir := DefaultConfig(), t.TempDir()
	config.DataDir, config.Listen, config.Firecracker, config.Guest = filepath.Join(dir, "data"), "localhost:0", dir+"/absent", dir+"/absent"
	for _, edit := range edits {
		edit(&config)
	}
	n, err := Start(t.Context(), config, slog.New(slog.DiscardHandler))
	if err == nil {
		_ = n.Close()
	}
	return config.DataDir, fmt.Sprint(err)
}

const gotPastTheChecks = "find the guest agent"

func wantReason(t *testing.T, reason string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(reason, phrase) {
			t.Errorf("%q is not in: %s", phrase, reason)
		}
	}
}

func TestPlainHTTPBeyondLoopbackMustBeNamed(t *testing.T) {
	emulated := func(c *Config) { c.VMM = "qemu" }
	for name, expose := range exposures(t) {
		dataDir, reason := failedStart(t, emulated, expose)
		wantReason(t, reason, name, "plain_http = true", "[tls]")
		if _, err := os.Stat(dataDir); err == nil {
			t.Errorf("with %s, the node touched its data folder before it refused", name)
		}
		_, reason = failedStart(t, emulated, expose, func(c *Config) { c.TLS.PlainHTTP = true })
		wantReason(t, reason, gotPastTheChecks)
	}
	_, reason := failedStart(t, emulated, func(c *Config) { c.OperatorListen, c.Ingress.Listen = "[::1]:0", "127.0.0.2:0" })
	wantReason(t, reason, gotPastTheChecks)
}

func TestANameIsJudgedByItsAddress(t *testing.T) {
	config := Config{Listen: "localhost:7070"}
	if err := config.resolveAddresses(); err != nil || config.Listen != "127.0.0.1:7070" || config.beyondLoopback() != "" {
		t.Errorf("localhost became %s, %v", config.Listen, err)
	}
	if config = (Config{Listen: "kiln.test:7070"}); config.beyondLoopback() == "" {
		t.Error("a name that was never looked up counts as loopback")
	}
}

func TestOnlyALoneNodeOnLoopbackFallsBackToTheEmulator(t *testing.T) {
	_, reason := failedStart(t)
	wantReason(t, reason, gotPastTheChecks)

	cases := exposures(t)
	cases["is in a fleet"] = func(c *Config) {
		c.Cluster.Gossip, c.Cluster.Secret, c.Store = "127.0.0.1:0", "0123456789abcdef", "file://"+t.TempDir()
	}
	cases[`vmm is "firecracker"`] = func(c *Config) { c.VMM = "firecracker" }
	proxied := func(c *Config) { c.TLS.PlainHTTP = true }
	for name, expose := range cases {
		_, reason := failedStart(t, proxied, expose)
		wantReason(t, reason, "cannot use Firecracker: ", name, `vmm = "qemu"`)
		_, reason = failedStart(t, proxied, expose, func(c *Config) { c.VMM = "qemu" })
		wantReason(t, reason, gotPastTheChecks)
	}
}
