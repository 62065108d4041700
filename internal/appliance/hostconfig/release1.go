package hostconfig

import (
	"maps"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

// Release 1 has neither tls.plain_http nor node.unencrypted_store, and refuses a config that
// does. It serves plain HTTP unless it is given a certificate, and encrypts only in a fleet.

// GossipAlone makes a node a fleet of one, which no other host can reach.
const GossipAlone = "127.0.0.1:0"

// FromRelease1 returns a config that has a machine do what release 1 did with text, and
// says so outright.
func FromRelease1(name, text string, m Machine) (string, error) {
	rack, err := parse(name, []byte(text), (*Config).check)
	if err != nil {
		return "", err
	}
	c := *rack.For(m)
	c.TLS.PlainHTTP = c.TLS.Certificate == ""
	if s := c.settings(); s.loneOnS3() || s.encryptsAlone() {
		c.Node = merge(c.Node, map[string]any{"unencrypted_store": true})
	}
	migrated, err := toml.Marshal(c)
	return string(migrated), err
}

// ForRelease1 returns a config with which release 1 boots, and keeps closed all that c
// does. The host's own certificate must have been put in c.TLS.
func (c Config) ForRelease1() (string, error) {
	c.TLS.PlainHTTP, c.RecoveryRecipients, c.System, c.Data.RAID, c.Data.Count = false, nil, System{}, "", 0
	c.Uplinks, c.Network.Routes, c.Network.OnLink = nil, nil, false
	if s := c.settings(); s.encryptsAlone() {
		c.Node = merge(without(c.Node, "cluster"), map[string]any{"cluster": map[string]any{"gossip": GossipAlone, "secret_file": s.Cluster.SecretFile}})
	}
	c.Node = without(c.Node, "unencrypted_store")
	text, err := toml.Marshal(c)
	return string(text), err
}

// without returns a copy of a table that lacks a key, in any case.
func without(table map[string]any, key string) map[string]any {
	copied := maps.Clone(table)
	maps.DeleteFunc(copied, func(other string, _ any) bool { return strings.EqualFold(other, key) })
	return copied
}
