package hostsetup

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
)

// A tpmless volume opens with its key, and cannot be sealed again. test/appliance has real ones.
type tpmless string

func (tpmless) SealedKey(context.Context) (string, error) { return "sealed", nil }

func (v tpmless) Recover(_ context.Context, key string) (bool, error) {
	if key != string(v) {
		return false, hostdisk.ErrWrongKey
	}
	return true, errors.New("there is no TPM")
}

func TestALockedHostIsReachedAsItsSavedConfigSays(t *testing.T) {
	m := newMachine(t)
	free, err := net.Listen("tcp", "127.0.0.1:0")
	m.check(errors.Join(err, free.Close()))
	port := free.Addr().(*net.TCPAddr).Port
	saved, err := m.parse("", named("a")+fmt.Sprintf("network = { interfaces = ['eno1'], vlan = 9 }\nnode.listen = ':%d'\ntls.plain_http = true", port))
	m.check(errors.Join(err, m.store(reachFile, reachOf(saved))))
	ended := make(chan error, 1)
	go func() { ended <- m.awaitUnlock(t.Context(), &hostconfig.Config{}, tpmless("right")) }()
	for len(ended) == 0 && m.status().LockedPort == 0 {
		time.Sleep(time.Millisecond)
	}
	m.want(m.read(hostconfig.NetworkDir+"/50-kiln-vlan.netdev")+Console{m.Machine}.summary(t.Context(), nil), "Id=9", "the data disk is locked", m.status().Config.Fingerprint)

	c, err := api.NewClient(fmt.Sprint("https://127.0.0.1:", port), "any", api.WithFingerprint(m.status().Config.Fingerprint))
	m.check(err)
	if _, err := c.Node(t.Context()); api.CodeOf(err) != api.CodeHostLocked {
		t.Errorf("another call gives %v", err)
	}
	for _, key := range []string{"", "wrong", strings.Repeat("x", 1<<13)} {
		if _, err := c.UnlockHost(t.Context(), api.UnlockRequest{Key: key}); api.CodeOf(err) != api.CodeHostRefused {
			t.Errorf("the key %.10q gives %v", key, err)
		}
	}
	lock, err := c.HostLock(t.Context())
	m.check(err)
	result, err := c.UnlockHost(t.Context(), api.UnlockRequest{Key: "right"})
	m.check(errors.Join(err, <-ended))
	m.want(lock.SealedKey+strings.Join(result.Warnings, ""), "sealed", "there is no TPM")
}
