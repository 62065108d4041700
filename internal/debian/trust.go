package debian

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	pgperrors "github.com/ProtonMail/go-crypto/openpgp/errors"
)

// systemKeyring belongs to the package debian-archive-keyring.
var systemKeyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

// verifyRelease returns the signed fields of an InRelease file.
func (a *Archive) verifyRelease(signed []byte) (stanza, error) {
	block, _ := clearsign.Decode(signed)
	if block == nil {
		return nil, errors.New("InRelease is not a signed release file")
	}
	keyring, keys, required, err := loadKeyring()
	if err != nil {
		return nil, err
	}
	_, err = block.VerifySignature(keys, nil)
	switch {
	case err == nil:
	case required || !errors.Is(err, pgperrors.ErrUnknownIssuer):
		return nil, fmt.Errorf("InRelease does not verify against %s: %w", keyring, err)
	case strings.HasPrefix(a.mirror, "https://"):
		a.progress("this host has no signing key for Debian " + Suite + ", so only HTTPS vouches for the mirror")
	default:
		return nil, fmt.Errorf("this host has no signing key for Debian %s and the mirror is not HTTPS; install a recent debian-archive-keyring or set KILN_DEBIAN_KEYRING", Suite)
	}

	release := parseStanza(block.Plaintext)
	if got := release["Codename"]; got != Suite {
		return nil, fmt.Errorf("InRelease is for %q, not %s", got, Suite)
	}
	if until, err := time.Parse(time.RFC1123, release["Valid-Until"]); err == nil && time.Now().After(until) {
		return nil, fmt.Errorf("InRelease expired on %s", until.Format(time.DateOnly))
	}
	return release, nil
}

// loadKeyring reads the keys that may sign the archive. A signature is required
// if the user chose the keyring or if it has a key for Suite: the mirror must
// not be able to escape the check by signing with a key of its own.
func loadKeyring() (path string, keys openpgp.EntityList, required bool, err error) {
	chosen := os.Getenv("KILN_DEBIAN_KEYRING")
	path, required = cmp.Or(chosen, systemKeyring), chosen != ""
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) && !required {
		return path, nil, false, nil
	}
	if err != nil {
		return "", nil, false, fmt.Errorf("read keyring: %w", err)
	}
	read := openpgp.ReadKeyRing
	if bytes.Contains(data, []byte("-----BEGIN PGP")) {
		read, data = openpgp.ReadArmoredKeyRing, bytes.TrimPrefix(data, []byte("\ufeff"))
	}
	if keys, err = read(bytes.NewReader(data)); err != nil {
		return "", nil, false, fmt.Errorf("read keyring %s: %w", path, err)
	}
	for _, key := range keys {
		for name := range key.Identities {
			required = required || strings.Contains(name, "/"+Suite+")")
		}
	}
	return path, keys, required, nil
}
