package rootfs_test

import (
	"strings"
	"testing"

	ti "github.com/kilnvm/kiln/internal/testimage"
	"github.com/kilnvm/kiln/rootfs"
)

func TestPublicOnlyReachesThisMachineOnlyWhereListed(t *testing.T) {
	registry := ti.MemoryRegistry(t, nil)
	image := small.Push(t, registry, "app:v1")
	opts := rootfs.Options{CacheDir: t.TempDir(), Anonymous: true, PublicOnly: true}
	refuse(t, image, opts, rootfs.ErrUnauthorized, "not public")
	opts.Registries = map[string]rootfs.Registry{registry.Host: {}}
	build(t, image, opts)
	refuse(t, strings.Replace(image, "127.0.0.1", "localhost", 1), opts, rootfs.ErrUnauthorized, "not public")
}
