package sshd

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/crypto/ssh"

	"github.com/kilnvm/kiln/internal/cache"
)

// HostAlias is the name under which ssh knows the key of every sandbox.
const HostAlias = "kiln-sandbox"

// HostKey returns the user's key, and a known_hosts file that has it. Both ends of the connection
// are on this machine, so one key serves all sandboxes, wherever they move.
func HostKey(ctx context.Context) (key ssh.Signer, knownHosts string, err error) {
	dir, err := cache.Path("", "ssh", "key")
	if err != nil {
		return nil, "", err
	}
	whole := func() bool {
		_, err := readKey(dir)
		return err == nil
	}
	err = cache.Ensure(ctx, dir, whole, func(partial string) error {
		seed := make([]byte, ed25519.SeedSize)
		rand.Read(seed)
		if err := os.WriteFile(filepath.Join(partial, "seed"), seed, 0o600); err != nil {
			return err
		}
		key, err := readKey(partial)
		if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(partial, "known_hosts"), append([]byte(HostAlias+" "), ssh.MarshalAuthorizedKey(key.PublicKey())...), 0o644)
	})
	if err == nil {
		key, err = readKey(dir)
	}
	return key, filepath.Join(dir, "known_hosts"), err
}

func readKey(dir string) (ssh.Signer, error) {
	seed, err := os.ReadFile(filepath.Join(dir, "seed"))
	if len(seed) != ed25519.SeedSize {
		return nil, errors.Join(errors.New("the SSH host key is missing or damaged"), err)
	}
	return ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(seed))
}
