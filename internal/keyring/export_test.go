package keyring

import "time"

// Advance moves the clock by which a tenant's leases run out.
func (k *Keyring) Advance(tenant string, d time.Duration) {
	l := &k.dataKeys(tenant).leases
	before := l.now
	l.now = func() time.Time { return before().Add(d) }
}
