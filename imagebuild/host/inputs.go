package host

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/doctor"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/textfile"
	"github.com/kilnvm/kiln/kernel"
)

// readInputs reads the small files, so that a mistake shows before the slow steps.
func (b *build) readInputs() (err error) {
	if b.key, err = bootslot.ReadPrivateKey(b.SigningKey); err != nil {
		return err
	}
	b.trusted = []ed25519.PublicKey{b.key.Public().(ed25519.PublicKey)}
	for _, path := range b.TrustedKeys {
		key, err := bootslot.ReadPublicKey(path)
		if err != nil {
			return err
		}
		b.trusted = append(b.trusted, key)
	}
	if b.Config != "" {
		if b.config, err = os.ReadFile(b.Config); err != nil {
			return err
		}
		rack, err := hostconfig.Parse(b.Config, b.config, nil)
		if err != nil {
			return err
		}
		if err := rack.CheckInstall(); err != nil {
			return fmt.Errorf("%s: %w", b.Config, err)
		}
	}
	if b.SecureBootKey != "" || b.SecureBootCertificate != "" {
		b.secureBoot, err = readSecureBoot(b.SecureBootKey, b.SecureBootCertificate)
	}
	return err
}

func readSecureBoot(keyFile, certificateFile string) (map[string][]byte, error) {
	if keyFile == "" || certificateFile == "" {
		return nil, errors.New("the key and the certificate for Secure Boot go together")
	}
	key, keyErr := textfile.Read(keyFile)
	certificate, err := textfile.Read(certificateFile)
	if err := errors.Join(keyErr, err); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return nil, fmt.Errorf("read %s and %s: %w", keyFile, certificateFile, err)
	}
	if _, ok := pair.PrivateKey.(*rsa.PrivateKey); !ok {
		return nil, fmt.Errorf("%s is not an RSA key, which is all that firmware knows", keyFile)
	}
	return map[string][]byte{"secure-boot.key": key, "secure-boot.crt": certificate}, nil
}

// findParts locates, fetches or builds what goes in beside Debian.
func (b *build) findParts(ctx context.Context) error {
	if b.Programs == "" {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		b.Programs = filepath.Dir(self)
	}
	for _, name := range programs {
		if path := filepath.Join(b.Programs, name); !hostinfo.IsStatic(path) {
			return fmt.Errorf("%s is missing or is not a static program; `make build` makes it", path)
		}
	}
	format, err := b.findFirecracker(ctx)
	if err != nil {
		return err
	}
	for _, path := range b.EarlierFirecrackers {
		earlier, err := hostinfo.FindFirecracker(path)
		if err = cmp.Or(err, checkStatic(earlier)); err != nil {
			return err
		}
		b.earlier = append(b.earlier, earlier)
	}
	guest := kernel.Tuned(kernel.Options{})
	if guest == nil {
		if guest, err = kernel.Build(ctx, kernel.Options{Progress: b.Progress}); err != nil {
			return err
		}
	}
	b.guestKernel = filepath.Dir(guest.Path)
	b.release = bootslot.Release{
		Version: b.Version, StateFormat: hostinfo.StateFormat,
		Firecracker: b.firecracker.Version, SnapshotFormat: format, GuestKernel: guest.Release, Sentinel: true,
	}
	if b.BaseImage == "" {
		b.BaseImage, err = template.BaseImage(ctx, template.BaseOptions{Progress: b.Progress})
	}
	return err
}

func (b *build) findFirecracker(ctx context.Context) (snapshotFormat string, err error) {
	b.firecracker, err = hostinfo.FindFirecracker(b.Firecracker)
	if errors.Is(err, hostinfo.ErrNoFirecracker) {
		if err = doctor.Fix(ctx, doctor.Options{Progress: b.Progress}, doctor.NeedFirecracker); err == nil {
			b.firecracker, err = hostinfo.FindFirecracker("")
		}
	}
	if err = cmp.Or(err, checkStatic(b.firecracker)); err != nil {
		return "", err
	}
	return b.firecracker.SnapshotFormat()
}

func checkStatic(firecracker hostinfo.Firecracker) error {
	if !firecracker.Static {
		return fmt.Errorf("%s is dynamically linked and cannot run in a jail; use the official release", firecracker.Path)
	}
	return nil
}
