package hostdisk

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/size"
)

// payloadDir is where the initramfs of a network boot leaves what to install.
const payloadDir = bootslot.RunDir + "/payload"

// ErrHoldsData means that a disk was left alone.
var ErrHoldsData = errors.New("holds data")

// Payload returns the system that came with this network boot.
func Payload() (System, error) {
	s := System{ESP: map[string][]byte{}, Root: filepath.Join(payloadDir, "root.img")}
	if _, err := os.Stat(s.Root); err != nil {
		return s, errors.New("there is nothing to install; boot this machine from the network, with the files that `kiln host build` wrote")
	}
	esp := os.DirFS(filepath.Join(payloadDir, "esp"))
	return s, fs.WalkDir(esp, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			s.ESP[name], err = fs.ReadFile(esp, name)
		}
		return err
	})
}

// An Installer puts a system on a disk of this machine.
type Installer struct {
	System System
	// Disk is a Rule. If it is empty, the operator is asked.
	Disk string
	// Wipe allows a disk that holds data.
	Wipe bool
	// Mirror is the Rule for a second system disk, which a wipe erases too. It may be empty.
	Mirror string
	// Answers is the operator's terminal, or nil if there is none.
	Answers io.Reader
	Say     func(line string)
}

// Run installs, and puts the disk at the head of the firmware's boot order.
func (in Installer) Run(ctx context.Context) error {
	if in.Disk == "" {
		return in.promptAndInstall(ctx)
	}
	rule, err := ParseRule(in.Disk)
	if err != nil {
		return err
	}
	var chosen []Disk
	err = await(ctx, func(disks []Disk) (err error) {
		chosen, err = rule.choose(disks, 1)
		return err
	})
	if err != nil {
		return err
	}
	return in.installOn(ctx, chosen[0], in.Wipe)
}

// promptAndInstall asks until an installation has succeeded.
func (in Installer) promptAndInstall(ctx context.Context) error {
	if in.Answers == nil {
		return errors.New("name a disk, with --disk or with [install] disk in the config")
	}
	answers := bufio.NewScanner(in.Answers)
	ask := func(question string) string {
		in.Say(question)
		answers.Scan()
		return strings.TrimSpace(answers.Text())
	}
	for ctx.Err() == nil {
		disks, err := List(ctx)
		if err != nil {
			return err
		}
		for _, d := range disks {
			in.Say("  " + d.String())
		}
		in.Say("Install Kiln on which disk?")
		if !answers.Scan() {
			return errors.New("no disk was named")
		}
		i := slices.IndexFunc(disks, func(d Disk) bool { return d.Path == strings.TrimSpace(answers.Text()) })
		if i < 0 {
			in.Say("Type one of the names that begin with /dev/.")
			continue
		}
		err = in.installOn(ctx, disks[i], in.Wipe)
		if errors.Is(err, ErrHoldsData) && ask(disks[i].Path+" holds data. Type wipe to erase it.") == "wipe" {
			err = in.installOn(ctx, disks[i], true)
		}
		if err == nil {
			return nil
		}
		in.Say(err.Error())
	}
	return ctx.Err()
}

func (in Installer) installOn(ctx context.Context, d Disk, wipe bool) error {
	if err := in.System.Install(d, wipe); err != nil {
		return err
	}
	if wipe && in.Mirror != "" {
		if err := in.eraseTwin(ctx, d); err != nil {
			return err
		}
	}
	// Otherwise the firmware may boot from the network, and install, for ever.
	_, err := run(ctx, "efibootmgr", append(bootEntry(d), "--create")...)
	if err != nil {
		return fmt.Errorf("the system is on %s, but the boot order is unchanged; put that disk first in the firmware: %w", d, err)
	}
	in.Say("installed on " + d.String())
	return nil
}

// bootEntry describes a system disk to efibootmgr.
func bootEntry(d Disk) []string {
	return []string{"--disk", d.Path, "--part", "1", "--label", "Kiln", "--loader", `\EFI\BOOT\BOOTX64.EFI`}
}

// eraseTwin keeps the first boot from taking the data back from an earlier installation's mirror.
func (in Installer) eraseTwin(ctx context.Context, system Disk) error {
	var twin Disk
	err := await(ctx, func(disks []Disk) (err error) {
		twin, err = chooseTwin(in.Mirror, filter(disks, func(d Disk) bool { return d.Path != system.Path }))
		return err
	})
	if err != nil {
		return err
	}
	return twin.erase()
}

// Install makes d a system disk. Unless wipe is set, d must be blank.
func (s System) Install(d Disk, wipe bool) error {
	if d.Size < ImageSize {
		return fmt.Errorf("%s is too small; the system takes %s", d, size.Format(ImageSize))
	}
	if blank, err := d.isBlank(); err != nil {
		return err
	} else if !blank && !wipe {
		return fmt.Errorf("%s %w, and is left as it is; to erase it, use --wipe or [install] wipe = true", d, ErrHoldsData)
	}
	return d.overwrite(func(f *os.File, diskSize int64) error { return s.write(f, diskSize, d.Sector) })
}

func (d Disk) erase() error { return d.overwrite(func(*os.File, int64) error { return nil }) }

// overwrite makes a disk blank, and then has write fill it.
func (d Disk) overwrite(write func(f *os.File, diskSize int64) error) error {
	// On a block device, O_EXCL fails if any of it is in use.
	f, err := os.OpenFile(d.Path, os.O_RDWR|os.O_EXCL, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	end, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	// Without the third, the first boot would keep an earlier installation's data.
	for _, offset := range []int64{0, espStart, min(dataStart, end-mib), end - mib} {
		if _, err := f.WriteAt(make([]byte, mib), offset); err != nil {
			return err
		}
	}
	return errors.Join(write(f, end), f.Sync())
}
