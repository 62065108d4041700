package storetest

import (
	"sync"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// Home is that of a node on objects, which has no copies yet and holds nothing back.
func Home(objects store.Store) *keyring.Home {
	return &keyring.Home{Store: objects, Copies: &copies{}, Hold: func() error { return nil }}
}

type copies struct{ byTenant sync.Map }

func (c *copies) Read(tenant string) []byte {
	found, _ := c.byTenant.Load(tenant)
	content, _ := found.([]byte)
	return content
}

func (c *copies) Write(tenant string, content []byte) error {
	c.byTenant.Store(tenant, content)
	return nil
}
