package hostdisk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/size"
)

// Data says where the data partition belongs.
type Data struct {
	// Disk is a Rule. Empty means the rest of the system disk, and of its mirror.
	Disk string `json:"disk,omitempty"`
	// RAID, unless empty, joins Count of the disks that match, or else all of them.
	RAID  RAID `json:"raid,omitempty"`
	Count int  `json:"count,omitempty"`
	// Mirror is a Rule for a second system disk, or empty.
	Mirror string `json:"mirror,omitempty"`
	// Encrypt asks for LUKS, with its key in the TPM. It is made only if it will be Recoverable.
	Encrypt     bool `json:"-"`
	Recoverable bool `json:"-"`
	// Unknown is set on a host without a valid config. Its data is then looked
	// for on every disk, and none is made.
	Unknown bool `json:"-"`
}

// Links in bootslot.RunDir.
const (
	systemLink = bootslot.RunDir + "/disk"
	// dataLink is what var-lib-kiln.mount mounts.
	dataLink = bootslot.RunDir + "/data"
	// volumeLink leads to the data partition, if that is encrypted.
	volumeLink = bootslot.RunDir + "/encrypted"
)

// ErrNoRecovery refuses to make an encrypted disk that a change of firmware or board would lose.
var ErrNoRecovery = errors.New("[data] encrypt needs recovery_recipients, or a change of the firmware's keys locks the disk for good; " +
	"`kiln host new-recovery-key` makes a key and that line")

// OpenData finds the data partition or makes it, unlocks it, and links to it from
// bootslot.RunDir. It formats only free space of a system disk, or a blank disk.
// After ErrLocked, Volume.Recover can finish the job.
func OpenData(ctx context.Context, want Data, progress func(line string)) error {
	system, err := filepath.EvalSymlinks(systemLink)
	if err != nil {
		return bootslot.ErrNotAppliance
	}
	if want.Disk == "" && !want.Unknown {
		if err := keepEarlierData(ctx, system, progress); err != nil {
			return err
		}
	}
	place, err := want.locate(ctx, system, progress)
	if err != nil {
		return err
	}
	if place.data() == nil {
		if err := want.make(ctx, place, progress); err != nil {
			return err
		}
		if place, err = reread(ctx, place.Path); err != nil {
			return err
		}
	}
	switch p := place.data(); {
	case p == nil:
		return fmt.Errorf("the new data partition of %s has not appeared", place)
	case p.FileSystem == "crypto_LUKS":
		return Volume{p.Path}.unlock(ctx)
	case p.FileSystem != "xfs":
		return fmt.Errorf("the data partition %s holds no XFS, and is left as it is; repair it, or install again", p.Path)
	case want.Encrypt:
		return fmt.Errorf("[data] asks for encryption, and %s was made without; remove that key, or install again", p.Path)
	default:
		return link(dataLink, p.Path)
	}
}

func link(name, device string) error {
	return errors.Join(os.RemoveAll(name), os.Symlink(device, name))
}

// keepEarlierData lists again what a new image has left out of the system disk's table.
func keepEarlierData(ctx context.Context, system string, progress func(string)) error {
	d, err := reread(ctx, system)
	if err != nil || d.data() != nil || d.member() != nil {
		return err
	}
	f, err := os.OpenFile(d.Path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	kept, err := relistData(f, d.Size, d.Sector)
	if err := errors.Join(err, f.Close()); err != nil || !kept {
		return err
	}
	progress("keeping the data of an earlier installation on " + d.String())
	_, err = run(ctx, "partx", "--update", d.Path)
	return err
}

// locate returns the disk or the array that has the data, or else the one that should.
func (want Data) locate(ctx context.Context, system string, progress func(string)) (Disk, error) {
	var p placement
	err := await(ctx, func(disks []Disk) (err error) {
		if p, err = want.place(disks, system); err == nil && p.members != nil {
			err = checkComplete(ctx, p.members)
		}
		return err
	})
	switch {
	case err != nil && !errors.Is(err, errIncomplete):
		return Disk{}, err
	case p.members != nil:
		if err != nil {
			progress(err.Error())
		}
		return assemble(ctx, p.members)
	case len(p.disks) == 1:
		return p.disks[0], nil
	}
	if err := want.checkEncryption(); err != nil {
		return Disk{}, err
	}
	progress("joining " + describe(p.disks))
	return want.createArray(ctx, p.disks)
}

// A placement is the members of an array that exists, or else the disks for the data.
type placement struct{ members, disks []Disk }

// place prefers data that exists, in whatever form, to what the config would have made.
func (want Data) place(disks []Disk, systemPath string) (p placement, err error) {
	i := slices.IndexFunc(disks, func(d Disk) bool { return d.Path == systemPath })
	if i < 0 {
		return p, fmt.Errorf("the system disk %s is not writable", systemPath)
	}
	system, others := disks[i], slices.Delete(slices.Clone(disks), i, i+1)
	if system.data() != nil {
		return placement{disks: []Disk{system}}, nil
	}
	rule, eligible, err := want.eligible(others)
	if err != nil {
		return p, err
	}
	if system.arrayID() != "" {
		eligible = []Disk{system}
	}
	// A larger disk that was added later must not displace those in use.
	used := filter(eligible, func(d Disk) bool { return d.data() != nil || d.arrayID() != "" })
	switch {
	case len(used) > 1 && slices.ContainsFunc(used, func(d Disk) bool { return d.arrayID() == "" || d.arrayID() != used[0].arrayID() }):
		return p, fmt.Errorf("several disks hold Kiln's data; name one in [data] disk: %s", describe(used))
	case len(used) > 0 && used[0].arrayID() != "":
		for _, d := range filter(disks, func(d Disk) bool { return d.arrayID() == used[0].arrayID() }) {
			p.members = append(p.members, *d.member())
		}
		return p, nil
	case len(used) > 0:
		return placement{disks: used}, nil
	case want.Unknown:
		return p, errors.New("the data partition is made once the host has a valid config")
	case want.Disk == "" && want.Mirror == "":
		return placement{disks: []Disk{system}}, nil
	}
	twin, noTwin := chooseTwin(want.Mirror, others)
	if want.Disk == "" {
		return placement{disks: []Disk{system, twin}}, noTwin
	}
	count := 1
	if want.RAID != "" {
		count = want.Count
	}
	p.disks, err = rule.choose(filter(others, func(d Disk) bool { return d.Path != twin.Path }), count)
	return p, err
}

// eligible returns those of the other disks that may hold the data, and the rule that says so.
func (want Data) eligible(others []Disk) (rule Rule, disks []Disk, err error) {
	switch {
	case want.Unknown:
		return rule, others, nil
	case want.Disk != "":
		rule, err = ParseRule(want.Disk)
		return rule, filter(others, rule.matches), err
	case want.Mirror != "":
		rule, err = ParseRule(want.Mirror)
		return rule, filter(others, func(d Disk) bool { return d.isSystem() && rule.matches(d) }), err
	}
	return rule, nil, nil
}

func (want Data) checkEncryption() error {
	switch _, noTPM := os.Stat("/dev/tpmrm0"); {
	case want.Encrypt && !want.Recoverable:
		return ErrNoRecovery
	case want.Encrypt && noTPM != nil:
		return errors.New("[data] encrypt needs a TPM 2.0, and this host shows none; turn it on in the firmware, or remove that key")
	}
	return nil
}

func (want Data) make(ctx context.Context, d Disk, progress func(string)) error {
	if err := errors.Join(checkUsable(d), want.checkEncryption()); err != nil {
		return err
	}
	progress("making the data partition on " + d.String())
	definition := fmt.Sprintf("Type=%s\nLabel=%s\nFormat=xfs\n", dataType, dataLabel)
	if want.Encrypt {
		definition += "Encrypt=tpm2\n"
	}
	return addPartition(ctx, d, definition)
}

// checkUsable checks that a disk may get a partition for data.
func checkUsable(d Disk) error {
	need := int64(minDataSize + 2*mib)
	if d.isSystem() {
		need += dataStart
	}
	if d.Size < need {
		return fmt.Errorf("%s is too small for the data partition; it takes a disk of %s, or name another in [data] disk", d, size.Format(need))
	}
	if d.isSystem() && d.data() == nil && d.member() == nil {
		return nil
	}
	blank, err := d.isBlank()
	if err == nil && !blank {
		err = fmt.Errorf("%s %w, and is left as it is; erase it with blkdiscard, or name another in [data] disk", d, ErrHoldsData)
	}
	return err
}

// addPartition has systemd-repart fill a disk's free space. That lists a partition in the
// table only once it is formatted, so after a power cut the next boot starts again.
func addPartition(ctx context.Context, d Disk, definition string) error {
	definitions, empty := []string{definition}, "require"
	if d.isSystem() {
		slot := fmt.Sprintf("Type=%s\nSizeMaxBytes=%d\n", slotType, int64(SlotSize))
		gap := fmt.Sprintf("PaddingMinBytes=%d\nPaddingMaxBytes=%[1]d\n", dataStart-slotStart-2*SlotSize)
		definitions, empty = []string{slot, slot + gap, definition}, "refuse"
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
	// A key is bound to no PCR until its volume has a recovery key; see Volume.Seal.
	_, err = run(ctx, "systemd-repart", "--dry-run=no", "--definitions="+dir, "--empty="+empty, "--tpm2-device=auto", "--tpm2-pcrs=", d.Path)
	return err
}
