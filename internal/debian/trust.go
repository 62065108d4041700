package debian

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	pgperrors "github.com/ProtonMail/go-crypto/openpgp/errors"

	"github.com/kilnvm/kiln/internal/textfile"
)

// systemKeyring belongs to the package debian-archive-keyring.
var systemKeyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

// verifyRelease returns the signed fields of an InRelease file.
func (m *Mirror) verifyRelease(signed []byte) (stanza, error) {
	block, _ := clearsign.Decode(signed)
	if block == nil {
		return nil, errors.New("InRelease is not a signed release file")
	}
	ring, err := loadKeyring()
	if err != nil {
		return nil, err
	}
	_, err = block.VerifySignature(ring.keys, nil)
	switch {
	case err == nil:
	case ring.required || !errors.Is(err, pgperrors.ErrUnknownIssuer):
		return nil, fmt.Errorf("InRelease does not verify against %s: %w", ring.path, err)
	case strings.HasPrefix(m.url, "https://"):
		m.progress("this host has no signing key for Debian " + Suite + ", so only HTTPS vouches for the mirror")
	default:
		return nil, fmt.Errorf("this host has no signing key for Debian %s and the mirror is not HTTPS; install a recent debian-archive-keyring or set KILN_DEBIAN_KEYRING", Suite)
	}

	release := parseStanza(block.Plaintext)
	if got := release.Get("Codename"); got != Suite {
		return nil, fmt.Errorf("InRelease is for %q, not %s", got, Suite)
	}
	if until, err := time.Parse(time.RFC1123, release.Get("Valid-Until")); err == nil && time.Now().After(until) {
		return nil, fmt.Errorf("InRelease expired on %s", until.Format(time.DateOnly))
	}
	return release, nil
}

// A keyring holds the keys that may sign a release.
type keyring struct {
	path string
	data []byte
	keys openpgp.EntityList
	// required is set if the user chose the keyring or if it has a key for
	// Suite. The mirror must not escape the check by signing with its own key.
	required bool
}

func loadKeyring() (keyring, error) {
	chosen := os.Getenv("KILN_DEBIAN_KEYRING")
	k := keyring{path: cmp.Or(chosen, systemKeyring), required: chosen != ""}
	var err error
	if k.data, err = textfile.Read(k.path); errors.Is(err, fs.ErrNotExist) && !k.required {
		return k, nil
	}
	if err == nil && bytes.Contains(k.data, []byte("-----BEGIN PGP")) {
		k.data, err = dearmor(k.data)
	}
	if err == nil {
		k.keys, err = openpgp.ReadKeyRing(bytes.NewReader(k.data))
	}
	if err != nil {
		return k, fmt.Errorf("read keyring %s: %w", k.path, err)
	}
	for _, key := range k.keys {
		for name := range key.Identities {
			k.required = k.required || strings.Contains(name, "/"+Suite+")")
		}
	}
	return k, nil
}

func dearmor(text []byte) ([]byte, error) {
	block, err := armor.Decode(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(block.Body)
}

// Keyring returns keys with which apt can verify the mirror, in OpenPGP's binary
// form. A host that has no key for Suite gets Debian's current ones from the
// mirror, under the rules of Open.
func Keyring(ctx context.Context, scratch string, progress func(line string)) ([]byte, error) {
	ring, err := loadKeyring()
	if err != nil {
		return nil, err
	}
	if ring.required {
		return ring.data, nil
	}
	m, err := Open(ctx, "amd64", scratch, progress)
	if err != nil {
		return nil, err
	}
	p, err := m.Package("debian-archive-keyring")
	if err != nil {
		return nil, err
	}
	var data []byte
	err = m.Walk(ctx, p, func(name string, content io.Reader) (err error) {
		// One of the .gpg and .pgp names is a link to the other.
		if strings.HasPrefix(name, "/usr/share/keyrings/debian-archive-keyring.") {
			data, err = io.ReadAll(content)
		}
		return err
	})
	if err == nil && data == nil {
		err = fmt.Errorf("%s holds no keyring", p.Name)
	}
	return data, err
}
