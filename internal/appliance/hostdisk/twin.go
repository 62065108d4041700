package hostdisk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
)

// A mirrored system has two disks, each of which boots by itself. They are no array, since the
// boot loader writes to the one that it starts from. The other is its twin, and is kept a copy.

const (
	twinDir = bootslot.RunDir + "/twin"
	// rootCopy is the running root, in memory.
	rootCopy = bootslot.RunDir + "/root.img"
)

// chooseTwin returns the other disk that is a system disk already, or else the one to make so.
func chooseTwin(rule string, others []Disk) (Disk, error) {
	r, err := ParseRule(rule)
	if err != nil {
		return Disk{}, err
	}
	candidates := filter(others, func(d Disk) bool { return d.isSystem() && r.matches(d) })
	if len(candidates) == 0 {
		candidates = filter(others, func(d Disk) bool { return d.data() == nil && d.member() == nil })
	}
	chosen, err := r.choose(candidates, 1)
	if err != nil {
		return Disk{}, fmt.Errorf("[system] mirror: %w", err)
	}
	return chosen[0], nil
}

// layOutTwin gives a blank disk the partitions of a system disk, with nothing in them.
func layOutTwin(ctx context.Context, d Disk) (Disk, error) {
	err := System{}.Install(d, false)
	if errors.Is(err, ErrHoldsData) {
		err = fmt.Errorf("%s %w, and is left as it is; erase it with blkdiscard, or name another in [system] mirror", d, ErrHoldsData)
	}
	if err != nil {
		return Disk{}, err
	}
	// udev may have read the table already.
	_, _ = run(ctx, "partx", "--update", d.Path)
	if d, err = reread(ctx, d.Path); err == nil && !d.isSystem() {
		err = fmt.Errorf("the new partitions of %s have not appeared", d)
	}
	return d, err
}

// A SystemMirror keeps the twin of the system disk. It is not for concurrent use.
type SystemMirror struct {
	Rule     string
	Slots    *bootslot.Slots
	Progress func(line string)

	copied string // the twin, and what it was last given
}

// Mend brings the twin up to date, and reports on both disks.
func (m *SystemMirror) Mend(ctx context.Context) api.Array {
	a := api.Array{Name: "system", Level: "raid1", Members: 2, Working: 1}
	system, err := filepath.EvalSymlinks(systemLink)
	if err == nil {
		err = probe(ctx, system)
	}
	if err != nil {
		a.Problem = "the disk that the host booted from has failed; replace it, and reboot before the next update"
	} else if err := m.mend(ctx, system); err != nil {
		a.Problem, m.copied = err.Error(), ""
	} else {
		a.Working++
	}
	return a
}

// probe reads from a disk, past the cache.
func probe(ctx context.Context, disk string) error {
	if _, err := run(ctx, "dd", "if="+disk, "of=/dev/null", "iflag=direct", "bs=4096", "count=1"); err != nil {
		return fmt.Errorf("%s cannot be read; replace it: %w", disk, err)
	}
	return nil
}

func (m *SystemMirror) mend(ctx context.Context, system string) error {
	if err := moveRootToMemory(ctx); err != nil {
		return fmt.Errorf("move the root into memory: %w", err)
	}
	disks, err := List(ctx)
	if err != nil {
		return err
	}
	twin, err := chooseTwin(m.Rule, filter(disks, func(d Disk) bool { return d.Path != system }))
	if err == nil {
		err = probe(ctx, twin.Path)
	}
	if err != nil {
		return err
	}
	edition, err := m.Slots.Edition()
	switch {
	case err != nil:
		return err
	case edition == "" && twin.isSystem():
		return nil // a release on trial is not copied, so the twin stays a way back
	case edition == "":
		return fmt.Errorf("%s gets its copy once this release has passed its trial", twin)
	case !twin.isSystem():
		m.Progress("mirroring the system on " + twin.String())
		if twin, err = layOutTwin(ctx, twin); err != nil {
			return err
		}
	case twin.Partitions[0].PartUUID+edition == m.copied:
		return nil
	}
	if err := errors.Join(m.copyTo(ctx, twin), tellFirmware(ctx, twin)); err != nil {
		return err
	}
	m.Progress("the system is mirrored on " + twin.String())
	m.copied = twin.Partitions[0].PartUUID + edition
	return nil
}

func (m *SystemMirror) copyTo(ctx context.Context, twin Disk) (err error) {
	esp := twinDir + "/efi"
	if err := os.MkdirAll(esp, 0o700); err != nil {
		return err
	}
	_, _ = run(ctx, "fsck.fat", "-a", twin.Partitions[0].Path) // which fails if it has mended anything
	if _, err := run(ctx, "mount", "-t", "vfat", "-o", "nosuid,nodev,noexec,umask=077", twin.Partitions[0].Path, esp); err != nil {
		return err
	}
	defer func() {
		_, stuck := run(context.WithoutCancel(ctx), "umount", esp)
		err = errors.Join(err, stuck)
	}()
	return m.Slots.CopyTo(twinDir, func(slot string) error {
		return copyRoot(twin.Partitions[1+strings.Index("ab", slot)].Path, rootCopy, SlotSize)
	})
}

func copyRoot(to, from string, most int64) error {
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(copyFile(target, from, most), target.Sync(), target.Close())
}

// moveRootToMemory has dm-verity read from a copy, so that the host outlives the disk that it
// booted from.
func moveRootToMemory(ctx context.Context) error {
	if _, err := os.Stat(rootCopy); err == nil {
		return nil
	}
	out, err := run(ctx, "dmsetup", "table", "root")
	table := strings.Fields(string(out))
	const dataDevice, hashDevice, dataBlocks, rootHash, block = 4, 5, 8, 11, 4096
	if err != nil || len(table) <= rootHash {
		return errors.Join(err, fmt.Errorf("the root's table is %q", out))
	}
	blocks, err := strconv.ParseInt(table[dataBlocks], 10, 64)
	if err != nil {
		return err
	}
	const partial = rootCopy + ".partial"
	defer os.Remove(partial)
	// The tree follows the data, and has a block for each 128 of the level below.
	if err := copyRoot(partial, "/dev/block/"+table[dataDevice], (blocks+blocks/100+8)*block); err != nil {
		return err
	}
	if _, err := run(ctx, "veritysetup", "verify", partial, partial, table[rootHash], fmt.Sprint("--hash-offset=", blocks*block)); err != nil {
		return err
	}
	if out, err = run(ctx, "losetup", "--find", "--show", "--read-only", partial); err != nil {
		return err
	}
	table[dataDevice] = strings.TrimSpace(string(out))
	table[hashDevice] = table[dataDevice]
	if _, err := run(ctx, "dmsetup", "reload", "root", "--readonly", "--table", strings.Join(table, " ")); err != nil {
		return err
	}
	if _, err := run(ctx, "dmsetup", "resume", "root", "--nolockfs", "--noudevsync"); err != nil {
		return err
	}
	return os.Rename(partial, rootCopy)
}

// tellFirmware puts the twin last in the boot order. It has the next boot take the same way as
// this one, since an update is written only to the disk that the host booted from.
func tellFirmware(ctx context.Context, twin Disk) error {
	listing, err := run(ctx, "efibootmgr")
	find := func(pattern string) string {
		if found := regexp.MustCompile(`(?im)^` + pattern).FindSubmatch(listing); found != nil {
			return string(found[1])
		}
		return ""
	}
	entry := `Boot([0-9A-F]{4}).*` + regexp.QuoteMeta(twin.Partitions[0].PartUUID)
	if err == nil && find(entry) == "" {
		if listing, err = run(ctx, "efibootmgr", append(bootEntry(twin), "--create-only")...); err == nil {
			_, err = run(ctx, "efibootmgr", "--bootorder", strings.TrimPrefix(find(`BootOrder: (\S+)`)+","+find(entry), ","))
		}
	}
	if current := find(`BootCurrent: (\S+)`); err == nil && find(`Boot(`+current+`)\b`) != "" && find(`BootNext: (\S+)`) == "" {
		_, err = run(ctx, "efibootmgr", "--bootnext", current)
	}
	return err
}
