package hostdisk

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/recovery"
)

// A Volume is an encrypted data partition. Its LUKS2 header has two keys: one that the TPM has
// sealed, and a recovery key that is sealed to the operator's public keys.
type Volume struct{ device string }

// Errors of a Volume.
var (
	// ErrLocked means that the TPM does not open a volume that has a recovery key.
	ErrLocked   = errors.New("the TPM does not unlock the data disk")
	ErrWrongKey = errors.New("that is not the data disk's recovery key")
)

// EncryptedVolume returns the volume of the host whose files lie below root, if it has one.
func EncryptedVolume(root string) (v Volume, ok bool) {
	device, err := os.Readlink(filepath.Join(root, volumeLink))
	return Volume{device}, err == nil
}

// A token says how to get the keys of some key slots. Kiln adds its own fields to the one that
// systemd makes for a recovery key.
type token struct {
	Type       string   `json:"type"`
	Slots      []string `json:"keyslots"`
	PCRs       []int    `json:"tpm2-pcrs,omitempty"`
	Format     int      `json:"kiln-format,omitempty"`
	Sealed     string   `json:"kiln-sealed,omitempty"`
	Recipients []string `json:"kiln-recipients,omitempty"`
	// Serial tells the newer of two, which a power cut can leave.
	Serial int `json:"kiln-serial,omitempty"`
}

const (
	tpmToken, recoveryToken = "systemd-tpm2", "systemd-recovery"
	recoveryFormat          = 1
	// secureBootPCR measures the firmware's Secure Boot settings and keys. No update changes it.
	secureBootPCR = 7
)

// A header has the tokens by their numbers.
type header struct{ Tokens map[string]token }

func (v Volume) header(ctx context.Context) (h header, err error) {
	out, err := run(ctx, "cryptsetup", "luksDump", "--dump-json-metadata", v.device)
	if err == nil {
		err = json.Unmarshal(out, &h)
	}
	return h, err
}

// recovery returns the zero token if there is no recovery key.
func (h header) recovery() (newest token) {
	for _, t := range h.Tokens {
		if t.Format == recoveryFormat && len(t.Slots) > 0 && t.Serial > newest.Serial {
			newest = t
		}
	}
	return newest
}

// bound reports that the TPM opens the volume only under the Secure Boot settings that it was sealed under.
func (h header) bound() bool {
	for _, t := range h.Tokens {
		if t.Type == tpmToken && len(t.Slots) > 0 && !slices.Contains(t.PCRs, secureBootPCR) {
			return false
		}
	}
	return true
}

func secureBoot() bool {
	variable, _ := os.ReadFile("/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c")
	return len(variable) == 5 && variable[4] == 1 // after four bytes of attributes
}

func (v Volume) unlock(ctx context.Context) error {
	if err := link(volumeLink, v.device); err != nil {
		return err
	}
	err := v.attach(ctx, "-", "tpm2-device=auto,")
	if err == nil {
		return nil
	}
	if h, _ := v.header(ctx); h.recovery().Sealed != "" {
		return fmt.Errorf("%w: %w", ErrLocked, err)
	}
	return fmt.Errorf("the TPM does not unlock %s, which has no recovery key; restore the Secure Boot settings under which it was made: %w", v.device, err)
}

// attach does without dm-crypt's work queues, which were made for spinning disks and slow NVMe.
func (v Volume) attach(ctx context.Context, keyFile, options string) error {
	if _, err := run(ctx, "systemd-cryptsetup", "attach", dataLabel, v.device, keyFile, options+"headless=true,discard,no-read-workqueue,no-write-workqueue"); err != nil {
		return err
	}
	return link(dataLink, "/dev/mapper/"+dataLabel)
}

// Seal gives the volume a recovery key for recipients, unless there are none, and binds the
// TPM's key to what it should be.
//
// That is nothing while Secure Boot is off: any system can boot then, so a binding would protect
// nothing, and turning it on would lock the disk. A binding waits for a recovery key too.
func (v Volume) Seal(ctx context.Context, recipients []string) (state api.HostEncryption, err error) {
	const byTPM = "--unlock-tpm2-device=auto"
	h, err := v.header(ctx)
	if err == nil && len(recipients) > 0 && !slices.Equal(h.recovery().Recipients, recipients) {
		if err = v.renewRecoveryKey(ctx, byTPM, recipients); err == nil {
			h, err = v.header(ctx)
		}
	}
	state = api.HostEncryption{RecoveryRecipients: h.recovery().Recipients, SecureBoot: h.bound()}
	if bind := secureBoot() && (state.SecureBoot || state.RecoveryRecipients != nil); err == nil && bind != state.SecureBoot {
		if err = v.sealInTPM(ctx, byTPM, bind); err == nil {
			state.SecureBoot = bind
		}
	}
	return state, err
}

// sealInTPM removes the old key only once the new one is there.
func (v Volume) sealInTPM(ctx context.Context, unlock string, bind bool) error {
	pcrs := "--tpm2-pcrs="
	if bind {
		pcrs += fmt.Sprint(secureBootPCR)
	}
	_, err := run(ctx, "systemd-cryptenroll", unlock, "--tpm2-device=auto", pcrs, "--wipe-slot=tpm2", v.device)
	return err
}

// renewRecoveryKey removes the old key only once the new one can be had from the header.
func (v Volume) renewRecoveryKey(ctx context.Context, unlock string, recipients []string) error {
	before, err := v.header(ctx)
	if err != nil {
		return err
	}
	key, err := run(ctx, "systemd-cryptenroll", unlock, "--recovery-key", v.device)
	if err != nil {
		return err
	}
	sealed, sealErr := recovery.Seal(strings.TrimSpace(string(key)), recipients)
	after, err := v.header(ctx)
	if err := errors.Join(sealErr, err); err != nil {
		return err
	}
	for id, t := range after.Tokens {
		if _, old := before.Tokens[id]; old || t.Type != recoveryToken {
			continue
		}
		t.Format, t.Sealed, t.Recipients, t.Serial = recoveryFormat, sealed, recipients, before.recovery().Serial+1
		content, err := json.Marshal(t)
		if err == nil {
			_, err = feed(ctx, content, "cryptsetup", "token", "import", "--token-replace", "--token-id="+id, v.device)
		}
		if err != nil {
			return err
		}
		return v.dropRecoveryKeys(ctx, before)
	}
	return errors.New("systemd-cryptenroll has added no recovery key")
}

// dropRecoveryKeys spares any that the operator has enrolled by hand.
func (v Volume) dropRecoveryKeys(ctx context.Context, of header) error {
	for id, t := range of.Tokens {
		if t.Format != recoveryFormat {
			continue
		}
		for _, slot := range t.Slots {
			if _, err := run(ctx, "cryptsetup", "luksKillSlot", "--batch-mode", v.device, slot); err != nil {
				return err
			}
		}
		if _, err := run(ctx, "cryptsetup", "token", "remove", "--token-id="+id, v.device); err != nil {
			return err
		}
	}
	return nil
}

// SealedKey returns the recovery key, as recovery.Seal made it.
func (v Volume) SealedKey(ctx context.Context) (string, error) {
	h, err := v.header(ctx)
	return h.recovery().Sealed, err
}

var recoveryKeyPattern = regexp.MustCompile(`^[cbdefghijklnrtuv]{8}(-[cbdefghijklnrtuv]{8}){7}$`)

// Recover unlocks the volume with its recovery key. It then seals it in the TPM again, and
// replaces the recovery key, which has travelled. unlocked is true if only those steps failed.
func (v Volume) Recover(ctx context.Context, key string) (unlocked bool, err error) {
	if !recoveryKeyPattern.MatchString(key) {
		return false, ErrWrongKey
	}
	const keyFile = bootslot.RunDir + "/recovery-key" // in memory
	defer os.Remove(keyFile)
	if err := os.WriteFile(keyFile, []byte(key), 0o600); err != nil {
		return false, err
	}
	if err := v.attach(ctx, keyFile, ""); err != nil {
		return false, fmt.Errorf("%w: %w", ErrWrongKey, err)
	}
	h, err := v.header(ctx)
	if err != nil {
		return true, err
	}
	// systemd would take the key of another TPM, under the same settings, for the one to enrol.
	if _, err := run(ctx, "systemd-cryptenroll", "--wipe-slot=tpm2", v.device); err != nil {
		return true, err
	}
	const byKey = "--unlock-key-file=" + keyFile
	return true, errors.Join(v.sealInTPM(ctx, byKey, secureBoot()), v.renewRecoveryKey(ctx, byKey, h.recovery().Recipients))
}
