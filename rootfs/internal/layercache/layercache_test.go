package layercache

import (
	"bytes"
	"fmt"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"
)

func TestOneTenantsPullsDoNotPushOutAnothers(t *testing.T) {
	c, err := Open(t.TempDir(), 10<<12)
	if err != nil {
		t.Fatal(err)
	}
	if err := unix.Setxattr(c.dir, tenantAttribute, []byte("probe"), 0); err != nil {
		t.Skipf("the temporary folder has no extended attributes: %v", err)
	}
	layers := map[string][]v1.Descriptor{}
	for i := range 32 {
		if c.Tenant = "noisy"; i < 2 {
			c.Tenant = "quiet"
		}
		content := []byte(fmt.Sprint(i))
		digest, size, _ := v1.SHA256(bytes.NewReader(content))
		d := v1.Descriptor{Digest: digest, Size: size}
		f, err := c.Put(t.Context(), "registry", d, bytes.NewReader(content))
		if err != nil {
			t.Fatal(err)
		}
		_ = f.Close()
		layers[c.Tenant] = append(layers[c.Tenant], d)
		c.Trim()
	}
	for tenant, want := range map[string]int{"quiet": 2, "noisy": 8} {
		kept := 0
		for _, d := range layers[tenant] {
			if f := c.Get(t.Context(), "registry", d, func() bool { return true }); f != nil {
				kept++
				_ = f.Close()
			}
		}
		if kept != want {
			t.Errorf("%s has %d layers, want %d", tenant, kept, want)
		}
	}
}
