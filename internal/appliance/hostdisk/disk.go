package hostdisk

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/diskfs/go-diskfs/partition/gpt"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/size"
)

// A Disk is a block device, or a partition of one, as lsblk has it.
type Disk struct {
	Path       string `json:"path"`
	Size       int64  `json:"size"`
	Sector     int64  `json:"log-sec"`
	Model      string `json:"model"`
	Serial     string `json:"serial"`
	Transport  string `json:"tran"`
	Kind       string `json:"type"`
	ReadOnly   bool   `json:"ro"`
	PartType   string `json:"parttype"`
	PartUUID   string `json:"partuuid"`
	FileSystem string `json:"fstype"`
	UUID       string `json:"uuid"`
	Partitions []Disk `json:"children"`
}

func (d Disk) String() string {
	text := d.Path + " (" + size.Format(d.Size)
	for _, field := range [][2]string{{"transport", d.Transport}, {"model", d.Model}, {"serial", d.Serial}} {
		if value := strings.TrimSpace(field[1]); value != "" {
			text += ", " + field[0] + "=" + value
		}
	}
	return text + ")"
}

func (d Disk) partition(kind gpt.Type) *Disk {
	i := slices.IndexFunc(d.Partitions, func(p Disk) bool { return strings.EqualFold(p.PartType, string(kind)) })
	if i < 0 {
		return nil
	}
	return &d.Partitions[i]
}

func (d Disk) data() *Disk { return d.partition(dataType) }

// member is the disk's share of an array.
func (d Disk) member() *Disk { return d.partition(memberType) }

func (d Disk) isSystem() bool {
	return len(d.Partitions) >= 3 && d.partition(slotType) == &d.Partitions[1]
}

func filter(disks []Disk, keep func(Disk) bool) []Disk {
	return slices.DeleteFunc(slices.Clone(disks), func(d Disk) bool { return !keep(d) })
}

func paths(disks []Disk) (paths []string) {
	for _, d := range disks {
		paths = append(paths, d.Path)
	}
	return paths
}

func describe(disks []Disk) string {
	var names []string
	for _, d := range disks {
		names = append(names, d.String())
	}
	return cmp.Or(strings.Join(names, "; "), "none")
}

// List returns this machine's writable disks.
func List(ctx context.Context) ([]Disk, error) {
	devices, err := lsblk(ctx)
	return filter(devices, func(d Disk) bool { return d.Kind == "disk" && !d.ReadOnly && d.Size > 0 }), err
}

// reread describes one device as it is now.
func reread(ctx context.Context, path string) (Disk, error) {
	devices, err := lsblk(ctx, path)
	if len(devices) == 0 {
		return Disk{}, cmp.Or(err, fmt.Errorf("%s has gone", path))
	}
	return devices[0], nil
}

func lsblk(ctx context.Context, devices ...string) ([]Disk, error) {
	// lsblk reports what udev has found so far.
	if _, err := run(ctx, "udevadm", "settle", "--timeout=600"); err != nil {
		return nil, err
	}
	out, err := run(ctx, "lsblk", append(devices, "--json", "--tree", "--bytes", "--output=PATH,SIZE,LOG-SEC,MODEL,SERIAL,TRAN,TYPE,RO,PARTTYPE,PARTUUID,FSTYPE,UUID")...)
	if err != nil {
		return nil, err
	}
	var listing struct{ Blockdevices []Disk }
	if err := json.Unmarshal(out, &listing); err != nil {
		return nil, fmt.Errorf("read lsblk's output: %w", err)
	}
	return listing.Blockdevices, nil
}

// diskPatience is how long a slow controller gets to show its disks.
const diskPatience = time.Minute

// await calls pick with the disks until one matches.
func await(ctx context.Context, pick func([]Disk) error) error {
	for deadline := time.Now().Add(diskPatience); ; {
		disks, err := List(ctx)
		if err == nil {
			err = pick(disks)
		}
		if !errors.Is(err, errNoMatch) || time.Now().After(deadline) {
			return err
		}
		if err := retry.Sleep(ctx, 2*time.Second); err != nil {
			return err
		}
	}
}

func run(ctx context.Context, program string, args ...string) ([]byte, error) {
	return feed(ctx, nil, program, args...)
}

// feed is run with standard input.
func feed(ctx context.Context, input []byte, program string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	if cmd.Stderr = &stderr; input != nil {
		cmd.Stdin = bytes.NewReader(input)
	}
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
