package host

import (
	"crypto/ed25519"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
)

// EnsureSigningKey makes a new key for Options.SigningKey at path, unless a file
// is there.
func EnsureSigningKey(path string) (made bool, err error) {
	_, key, err := ed25519.GenerateKey(nil)
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700)); err != nil {
		return false, err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	_, err = f.Write(bootslot.EncodePrivateKey(key))
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return false, errors.Join(err, os.Remove(path))
	}
	return true, nil
}
