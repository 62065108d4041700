package keyring

import "time"

// Advance moves the clock by which a tenant's keys from Vault expire.
func (k *Keyring) Advance(tenant string, d time.Duration) {
	v := k.tenants[tenant].source.(*vault)
	before := v.now
	v.now = func() time.Time { return before().Add(d) }
}
