package hostconfig

import (
	"errors"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

// ErrNoSecret refuses an S3 store that the node would have nothing to encrypt with. The
// node cannot tell that from its config, but an appliance has no other source of a secret.
var ErrNoSecret = errors.New("an S3 store needs a secret, or whoever reads the bucket reads the sandboxes; " +
	"put one from `openssl rand -hex 32` under [files] as `secret = \"…\"`, and add `cluster.secret_file = \"" + FilesDir + "/secret\"` under [node]; " +
	"or, to store in the clear, add `unencrypted_store = true` there")

// nodeSettings are the keys of [node] that the host acts on too.
type nodeSettings struct {
	Store            string `toml:"store"`
	UnencryptedStore bool   `toml:"unencrypted_store"`
	Cluster          struct {
		Gossip     string `toml:"gossip"`
		SecretFile string `toml:"secret_file"`
	} `toml:"cluster"`
	Ingress struct {
		Domain string `toml:"domain"`
	} `toml:"ingress"`
}

// settings reads the keys as the node's decoder does, in any case. A value of the wrong
// type is left for the node's own check to name.
func (c *Config) settings() (s nodeSettings) {
	if text, err := toml.Marshal(c.Node); err == nil {
		_ = toml.Unmarshal(text, &s)
	}
	return s
}

// loneOnS3 reports whether the node has an S3 store, and is in no fleet.
func (s nodeSettings) loneOnS3() bool {
	return s.Cluster.Gossip == "" && strings.HasPrefix(strings.ToLower(strings.TrimSpace(s.Store)), "s3:")
}

// encryptsAlone reports whether the node is in no fleet, and encrypts with its secret. It
// does so for any store outside its data folder.
func (s nodeSettings) encryptsAlone() bool {
	store := strings.TrimSpace(s.Store)
	private := store == "" || strings.HasPrefix(store+"/", "file:///var/lib/kiln/")
	return s.Cluster.Gossip == "" && s.Cluster.SecretFile != "" && !s.UnencryptedStore && !private
}

// StoresInTheClear reports whether the node writes to S3 unencrypted.
func (c *Config) StoresInTheClear() bool {
	s := c.settings()
	return s.loneOnS3() && !s.encryptsAlone()
}

func (c *Config) checkStore() error {
	if c.StoresInTheClear() && !c.settings().UnencryptedStore {
		return ErrNoSecret
	}
	return nil
}
