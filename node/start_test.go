package node

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// All starts share a data folder, so each also shows that the one before let go of it.
func TestAStartThatFailsSaysWhy(t *testing.T) {
	data, foreign := t.TempDir(), "file://"+t.TempDir()
	objects, err := store.Open(foreign, store.S3Options{})
	if err == nil {
		_, err = keyring.AgreeOnFleetKey(t.Context(), objects, [][]byte{[]byte("another fleet's")}, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
	const gossip, secret = "127.0.0.1:0", "0123456789abcdef"
	for _, c := range []struct {
		saying string
		edit   func(*Config)
	}{
		{"find the guest agent", func(c *Config) { c.Guest = data + "/absent" }},
		{"the store's URL", func(c *Config) { c.Store = "ftp://store" }},
		{"in its own data folder", func(c *Config) { c.Cluster.Gossip, c.Cluster.Secret = gossip, secret }},
		{"in its own data folder", func(c *Config) { c.Cluster.Gossip, c.Store = gossip, "file://"+data+"/elsewhere/../store" }},
		{"a fleet with another secret", func(c *Config) { c.Cluster.Gossip, c.Cluster.Secret, c.Store = gossip, secret, foreign }},
	} {
		config := DefaultConfig()
		config.DataDir, config.Listen, config.Guest, config.VMM = data, "127.0.0.1:0", os.Args[0], "qemu"
		c.edit(&config)
		n, err := Start(t.Context(), config, slog.New(slog.DiscardHandler))
		if err == nil {
			_ = n.Close()
		}
		if !strings.Contains(fmt.Sprint(err), c.saying) {
			t.Errorf("got %v, want an error that says %q", err, c.saying)
		}
	}
}
