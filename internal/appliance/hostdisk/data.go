package hostdisk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/size"
)

// Data says where the data partition belongs.
type Data struct {
	// Disk is a Rule. Empty means the rest of the system disk.
	Disk string
	// Encrypt asks for LUKS, with its key in the TPM.
	Encrypt bool
	// Unknown is set on a host without a valid config. Its data is then looked
	// for on every disk, and none is made.
	Unknown bool
}

// dataLink is what var-lib-kiln.mount mounts.
const dataLink = bootslot.RunDir + "/data"

// OpenData finds the data partition or makes it, unlocks it, and links to it from
// bootslot.RunDir. It formats only free space of the system disk, or a blank disk.
func OpenData(ctx context.Context, want Data, progress func(line string)) error {
	system, err := filepath.EvalSymlinks(bootslot.RunDir + "/disk")
	if err != nil {
		return bootslot.ErrNotAppliance
	}
	var place Disk
	locate := func(disks []Disk) (err error) {
		place, err = want.chooseDisk(disks, system)
		return err
	}
	if err := await(ctx, locate); err != nil {
		return err
	}
	if place.data() == nil {
		if err := want.make(ctx, place, place.Path == system, progress); err != nil {
			return err
		}
		if err := await(ctx, locate); err != nil {
			return err
		}
	}
	device, err := want.unlock(ctx, place)
	if err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(dataLink), os.Symlink(device, dataLink))
}

func (d Disk) data() *Disk {
	i := slices.IndexFunc(d.Partitions, func(p Disk) bool { return strings.EqualFold(p.PartType, string(dataType)) })
	if i < 0 {
		return nil
	}
	return &d.Partitions[i]
}

// chooseDisk returns the disk that has the data, or else the one that should.
func (want Data) chooseDisk(disks []Disk, systemPath string) (Disk, error) {
	i := slices.IndexFunc(disks, func(d Disk) bool { return d.Path == systemPath })
	if i < 0 {
		return Disk{}, fmt.Errorf("the system disk %s is not writable", systemPath)
	}
	if disks[i].data() != nil || want.Disk == "" && !want.Unknown {
		return disks[i], nil
	}
	var rule Rule
	if !want.Unknown {
		var err error
		if rule, err = ParseRule(want.Disk); err != nil {
			return Disk{}, err
		}
	}
	others := slices.Delete(slices.Clone(disks), i, i+1)
	// A larger disk that was added later must not displace the one in use.
	used := slices.DeleteFunc(slices.Clone(others), func(d Disk) bool { return d.data() == nil || !rule.matches(d) })
	switch {
	case len(used) > 1:
		return Disk{}, fmt.Errorf("several disks hold Kiln's data; name one in [data] disk: %s", describe(used))
	case len(used) == 1:
		return used[0], nil
	case want.Unknown:
		return Disk{}, errors.New("the data partition is made once the host has a valid config")
	}
	return rule.choose(others)
}

func (want Data) make(ctx context.Context, d Disk, isSystem bool, progress func(string)) error {
	f, err := os.OpenFile(d.Path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	kept, err := checkUsable(f, d, isSystem)
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	if kept {
		progress("keeping the data of an earlier installation on " + d.String())
		_, err := run(ctx, "partx", "--update", d.Path)
		return err
	}
	if _, err := os.Stat("/dev/tpmrm0"); want.Encrypt && err != nil {
		return errors.New("[data] encrypt needs a TPM 2.0, and this host shows none; turn it on in the firmware, or remove that key")
	}
	progress("making the data partition on " + d.String())
	return want.repart(ctx, d.Path, isSystem)
}

// checkUsable checks that a disk may get a data partition. On a system disk it may
// instead find an earlier one, and keep that.
func checkUsable(f *os.File, d Disk, isSystem bool) (kept bool, err error) {
	need := int64(minDataSize + 2*mib)
	if isSystem {
		need += dataStart
	}
	if d.Size < need {
		return false, fmt.Errorf("%s is too small for the data partition; it takes a disk of %s, or name another in [data] disk", d, size.Format(need))
	}
	if isSystem {
		return relistData(f, d.Size, d.Sector)
	}
	blank, err := isBlank(f, d.Size)
	if err == nil && !blank {
		err = fmt.Errorf("%s holds data, and is left as it is; erase it with blkdiscard, or name another in [data] disk", d)
	}
	return false, err
}

// repart has systemd-repart make the partition. That lists it in the table only
// once it is formatted, so after a power cut the next boot starts again.
func (want Data) repart(ctx context.Context, disk string, isSystem bool) error {
	data := fmt.Sprintf("Type=%s\nLabel=%s\nFormat=xfs\n", dataType, dataLabel)
	if want.Encrypt {
		data += "Encrypt=tpm2\n"
	}
	definitions, empty := []string{data}, "require"
	if isSystem {
		slot := fmt.Sprintf("Type=%s\nSizeMaxBytes=%d\n", slotType, int64(SlotSize))
		gap := fmt.Sprintf("PaddingMinBytes=%d\nPaddingMaxBytes=%[1]d\n", dataStart-slotStart-2*SlotSize)
		definitions, empty = []string{slot, slot + gap, data}, "refuse"
	}
	dir, err := os.MkdirTemp("", "repart")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	for i, text := range definitions {
		if err := os.WriteFile(filepath.Join(dir, fmt.Sprint(i, ".conf")), []byte("[Partition]\n"+text), 0o600); err != nil {
			return err
		}
	}
	// PCR 7 is the Secure Boot policy, which an update does not change.
	_, err = run(ctx, "systemd-repart", "--dry-run=no", "--definitions="+dir, "--empty="+empty, "--tpm2-device=auto", "--tpm2-pcrs=7", disk)
	return err
}

// unlock returns the device that has the file system.
func (want Data) unlock(ctx context.Context, d Disk) (string, error) {
	switch p := d.data(); {
	case p == nil:
		return "", fmt.Errorf("the new data partition of %s has not appeared", d)
	case p.FileSystem == "crypto_LUKS":
		if _, err := run(ctx, "systemd-cryptsetup", "attach", dataLabel, p.Path, "-", "tpm2-device=auto,headless=true,discard"); err != nil {
			return "", fmt.Errorf("the TPM does not unlock %s; restore the Secure Boot settings under which it was made: %w", p.Path, err)
		}
		return "/dev/mapper/" + dataLabel, nil
	case p.FileSystem != "xfs":
		return "", fmt.Errorf("the data partition %s holds no XFS, and is left as it is; repair it, or install again", p.Path)
	case want.Encrypt:
		return "", fmt.Errorf("[data] asks for encryption, and %s was made without; remove that key, or install again", p.Path)
	default:
		return p.Path, nil
	}
}
