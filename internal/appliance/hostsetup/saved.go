package hostsetup

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
)

const savedFormat = 1

// saved is the confirmed config. The host can roll back to release 1, which reads and writes
// the same file but knows neither Config nor Migrated. If it saves a config, they are gone.
type saved struct {
	Format int    `json:"format"`
	Source string `json:"source"`
	// Config is the text that the host obeys, and Release1 the one that release 1 would.
	Config   string `json:"config,omitempty"`
	Release1 string `json:"text"`
	// Migrated means that the host wrote Config, from a config that release 1 had saved.
	Migrated bool `json:"migrated,omitempty"`
	// Boot is the digest of what the host found at boot when this was saved. If a
	// later boot finds something else, that is the newer of the two.
	Boot string `json:"boot"`

	// unsaved means that the migration has yet to be written.
	unsaved bool
}

// saved migrates what release 1 left, but does not write it.
func (h *Host) saved() (s saved, err error) {
	switch err = h.load(savedFile, &s); {
	case err != nil:
	case s.Format > savedFormat:
		err = fmt.Errorf("%s has format %d, and this Kiln reads up to %d", savedFile, s.Format, savedFormat)
	case s.Config == "" && s.Release1 != "":
		s.Migrated, s.unsaved = true, true
		s.Config, err = hostconfig.FromRelease1("the saved config", s.Release1, hostconfig.Identify(h.Root))
	}
	return s, err
}

// save keeps a config that the host was given.
func (h *Host) save(s saved) error {
	config, err := h.parse(s.Source, s.Config)
	if err != nil {
		return err
	}
	if config, err = h.withCertificate(*config); err != nil {
		return err
	}
	if s.Release1, err = config.ForRelease1(); err != nil {
		return err
	}
	s.Format = savedFormat
	if err := h.store(savedFile, s); err != nil {
		return err
	}
	_ = h.noteReach(config) // the next boot tries again, and says if it cannot
	return nil
}

// releaseOnTrial reports whether the host may yet return, unasked, to the release that it came from.
func (h *Host) releaseOnTrial() bool {
	_, err := os.Stat(h.path(bootslot.RunDir + "/trial"))
	return err == nil
}

// Migrate saves the migration of release 1's config, and adds its warnings to the status.
// Both have to wait while the release is on trial. On any other host it does nothing.
func (h *Host) Migrate(ctx context.Context) error {
	unlock, err := h.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	current, err := h.saved()
	if err != nil || !current.Migrated {
		return err
	}
	notSaved := h.saveMigration(current)
	status, statusErr := h.Status()
	config, err := h.parse("the saved config", current.Config)
	if err := errors.Join(statusErr, err); err != nil || h.Trying() {
		return errors.Join(notSaved, err)
	}
	status.Config.Warnings = h.warnings(current, config)
	return errors.Join(notSaved, h.store(statusFile, status))
}

// saveMigration leaves release 1's own text as it was.
func (h *Host) saveMigration(s saved) error {
	if !s.unsaved || h.releaseOnTrial() {
		return nil
	}
	return h.store(savedFile, s)
}

// warnings name what a migrated config leaves open, and the command that closes it.
func (h *Host) warnings(current saved, config *hostconfig.Config) (warnings []string) {
	if !current.Migrated || h.releaseOnTrial() { // the fingerprint takes a key, which is saved
		return nil
	}
	command := "kiln host apply-config FILE"
	if config.TLS.PlainHTTP {
		command += fmt.Sprintf(" --new-url https://HOST:%d", config.OperatorPort())
		if own, err := h.certificateOf(keyFile); err == nil {
			command += " --new-fingerprint " + fingerprint(own)
		}
		warnings = append(warnings, "the host serves plain HTTP, as it did before its update, so keys travel in the clear; "+
			"for HTTPS, send its config again: `"+command+"`")
	}
	if config.StoresInTheClear() {
		warnings = append(warnings, "the host writes to its S3 store in the clear, as it did before its update; to encrypt, give its config "+
			"a secret under [files], name that in cluster.secret_file under [node], and run `"+command+"`")
	}
	return warnings
}
