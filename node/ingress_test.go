package node

import (
	"net"
	"strings"
	"testing"
)

func TestPortURLs(t *testing.T) {
	for _, test := range []struct {
		domain string
		port   int
		secure bool
		want   string
	}{
		{"", 7070, false, "http://{port}-id.localhost:7070"},
		{"*.Sbx.Example.com.", 443, true, "https://{port}-id.sbx.example.com"},
		{"example.com", 80, false, "http://{port}-id.example.com"},
		{"example.com", 80, true, "https://{port}-id.example.com:80"},
	} {
		config := IngressConfig{Domain: test.domain}
		if got := config.portURL("id", &net.TCPAddr{Port: test.port}, test.secure); got != test.want || config.check() != nil {
			t.Errorf("%+v: got %s, %v", test, got, config.check())
		}
	}
}

func TestBadIngressAndLimitsStopTheStart(t *testing.T) {
	for key, spoil := range map[string]func(*Config){
		"ingress.domain: \"https":         func(c *Config) { c.Ingress.Domain = "https://example.com" },
		"ingress.domain: \"example":       func(c *Config) { c.Ingress.Domain = "example.com:443" },
		"ingress.domain: \"127":           func(c *Config) { c.Ingress.Domain = "127.0.0.1" },
		"limits.connections":              func(c *Config) { c.Limits.Connections = -1 },
		"limits.disk_bytes_per_second":    func(c *Config) { c.Limits.DiskBytesPerSecond = 200 }, // with its unit forgotten
		"limits.network_bytes_per_second": func(c *Config) { c.Limits.NetworkBytesPerSecond = 1 << 50 },
	} {
		config := DefaultConfig()
		config.DataDir, config.Listen = t.TempDir(), "127.0.0.1:0"
		spoil(&config)
		if _, err := Start(t.Context(), config, nil); err == nil || !strings.Contains(err.Error(), key) {
			t.Errorf("got %v, want an error about %s", err, key)
		}
	}
}
