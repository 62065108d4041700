package hostdisk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// RAID is a way to join data disks.
type RAID string

// The ways.
const (
	Stripe RAID = "stripe"
	Mirror RAID = "mirror"
)

// An array is Linux's software RAID over one partition of each disk. It then gets a data
// partition as a single disk would.
const (
	arrayDevice = "/dev/md0"
	arraySysfs  = "/sys/block/md0/md"
	arrayName   = "kiln:data"
)

var errIncomplete = fmt.Errorf("%w the rest of the data array", errNoMatch)

// arrayID names the array of which the disk has a member. It is empty if there is none.
func (d Disk) arrayID() string {
	if m := d.member(); m != nil && m.FileSystem == "linux_raid_member" {
		return m.UUID
	}
	return ""
}

var arrayState = regexp.MustCompile(`Array State : (\S+)`)

// rollCall returns a letter for each place in an array, as one member last knew it. A dot
// stands for a missing one.
func rollCall(ctx context.Context, member Disk) (string, error) {
	out, err := run(ctx, "mdadm", "--examine", member.Path)
	if state := arrayState.FindSubmatch(out); state != nil {
		return string(state[1]), nil
	}
	return "", cmp.Or(err, fmt.Errorf("mdadm tells no state of %s", member.Path))
}

// checkComplete looks for as many members as the array last had.
func checkComplete(ctx context.Context, members []Disk) error {
	for _, m := range members {
		// One that cannot be read is left for the assembly to turn away.
		if roll, _ := rollCall(ctx, m); len(strings.ReplaceAll(roll, ".", "")) > len(members) {
			return fmt.Errorf("%w, which has only %s", errIncomplete, describe(members))
		}
	}
	return nil
}

func assemble(ctx context.Context, members []Disk) (Disk, error) {
	if _, err := os.Stat(arraySysfs); err != nil {
		if _, err := run(ctx, "mdadm", append([]string{"--assemble", arrayDevice, "--run"}, paths(members)...)...); err != nil {
			return Disk{}, fmt.Errorf("the data array does not start, and is left as it is; put its missing disks back: %w", err)
		}
	}
	return reread(ctx, arrayDevice)
}

// createArray writes nothing unless all the disks can be used.
func (want Data) createArray(ctx context.Context, disks []Disk) (Disk, error) {
	for _, d := range disks {
		if err := checkUsable(d); err != nil && d.member() == nil {
			return Disk{}, err
		}
	}
	var members []Disk
	for _, d := range disks {
		var err error
		if want.Disk == "" && !d.isSystem() {
			if d, err = layOutTwin(ctx, d); err != nil {
				return Disk{}, err
			}
		}
		member, err := ensureMember(ctx, d)
		if err != nil {
			return Disk{}, err
		}
		members = append(members, member)
	}
	args := []string{"--create", arrayDevice, "--run", "--metadata=1.2", "--homehost=kiln", "--name=data", fmt.Sprint("--raid-devices=", len(members))}
	if want.RAID == Stripe {
		args = append(args, "--level=0")
	} else {
		level := "--level=10"
		if len(members) == 2 {
			level = "--level=1"
		}
		// A replacement may be a little smaller. Blocks that were never written need not agree,
		// and to copy them would fill every SSD.
		least := slices.MinFunc(members, func(a, b Disk) int { return cmp.Compare(a.Size, b.Size) }).Size
		args = append(args, level, fmt.Sprintf("--size=%dM", (least-least/100)/mib-256), "--assume-clean", "--bitmap=internal")
	}
	if _, err := run(ctx, "mdadm", append(args, paths(members)...)...); err != nil {
		return Disk{}, err
	}
	// Only the ends of each disk were known to be blank.
	if err := (Disk{Path: arrayDevice}).erase(); err != nil {
		return Disk{}, err
	}
	return reread(ctx, arrayDevice)
}

// ensureMember returns a disk's partition for the array, which it makes if need be.
func ensureMember(ctx context.Context, d Disk) (_ Disk, err error) {
	if d.member() == nil {
		if err := checkUsable(d); err != nil {
			return Disk{}, err
		}
		if err := addPartition(ctx, d, fmt.Sprintf("Type=%s\nLabel=kiln-member\n", memberType)); err != nil {
			return Disk{}, err
		}
		if d, err = reread(ctx, d.Path); err != nil {
			return Disk{}, err
		}
	}
	if d.member() == nil {
		return Disk{}, fmt.Errorf("the new partition of %s has not appeared", d)
	}
	return *d.member(), nil
}

// vacancies counts the members that the array lacks, and has no disk to rebuild on.
func vacancies() int {
	if _, err := os.Stat(arraySysfs + "/degraded"); err != nil {
		return 0 // there is no array, or a stripe, which cannot be rebuilt
	}
	places, _ := os.ReadFile(arraySysfs + "/raid_disks")
	count, _ := strconv.Atoi(strings.TrimSpace(string(places)))
	states, _ := filepath.Glob(arraySysfs + "/dev-*/state")
	for _, file := range states {
		if state, _ := os.ReadFile(file); !strings.Contains(string(state), "faulty") {
			count--
		}
	}
	return count
}

// inArray is also true of a member that has failed in this boot.
func (d Disk) inArray() bool {
	if d.member() == nil {
		return false
	}
	_, err := os.Stat(arraySysfs + "/dev-" + filepath.Base(d.member().Path))
	return err == nil
}

// MendArray rebuilds a mirror that lacks a member, on a blank disk that the rule allows or
// on a member that has only fallen behind. Its error says why no disk would do.
func (want Data) MendArray(ctx context.Context, progress func(line string)) error {
	if vacancies() <= 0 {
		return nil
	}
	// A disk that has been pulled keeps its name until the array lets go of it.
	_, _ = run(ctx, "mdadm", arrayDevice, "--remove", "detached")
	disks, err := List(ctx)
	if err != nil {
		return err
	}
	_, spare, err := want.eligible(disks)
	if err != nil {
		return err
	}
	var id string
	for _, d := range filter(disks, Disk.inArray) {
		id = cmp.Or(id, d.arrayID())
	}
	system, _ := filepath.EvalSymlinks(systemLink)
	var refusals []error
	for _, d := range disks {
		// The rule for a mirror may match only one of the two system disks.
		allowed := want.Disk == "" && d.Path == system || slices.Contains(paths(spare), d.Path) && d.isSystem() == (want.Disk == "")
		if !allowed || d.inArray() || vacancies() <= 0 {
			continue
		}
		if err := addMember(ctx, d, id); err != nil {
			refusals = append(refusals, err)
		} else {
			progress("rebuilding the data array on " + d.String())
		}
	}
	if vacancies() <= 0 {
		return nil
	}
	return errors.Join(refusals...)
}

func addMember(ctx context.Context, d Disk, id string) error {
	if m := d.member(); m != nil && m.FileSystem != "" {
		// One that has known the array to lack a member may have gone on without the others.
		if roll, _ := rollCall(ctx, *m); d.arrayID() != id || roll == "" || strings.Contains(roll, ".") {
			return fmt.Errorf("%s may hold data that the array lacks, and is left as it is; erase it with blkdiscard, or put in a blank one", d)
		}
	}
	member, err := ensureMember(ctx, d)
	if err == nil {
		_, err = run(ctx, "mdadm", arrayDevice, "--add", member.Path)
	}
	return err
}
