// Package hostdisk lays out the appliance's disks: the system disk, in an image
// file or on a server, and the data partition. docs/appliance.md is the manual.
package hostdisk

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/diskfs/go-diskfs/partition/gpt"

	"github.com/kilnvm/kiln/internal/size"
)

const (
	mib = 1 << 20

	espStart  = 1 * mib
	espSize   = 512 * mib // a size at which go-diskfs's FAT is sound
	slotStart = espStart + espSize

	// SlotSize is the most that a root can take.
	SlotSize = 2048 * mib
	// ImageSize is the length of a disk image. Its last MiB holds the backup GPT.
	ImageSize = slotStart + 2*SlotSize + mib

	// dataStart lies beyond the image, so that writing one again spares the data.
	dataStart   = ImageSize
	minDataSize = 4096 * mib
	dataLabel   = "kiln-data"

	// The types are Kiln's own, so no other system mounts these partitions unasked.
	slotType   gpt.Type = "6B696C6E-736C-4F74-9D1E-52A7C0F3B801"
	dataType   gpt.Type = "6B696C6E-6461-4A61-9D1E-52A7C0F3B802"
	memberType gpt.Type = "6B696C6E-6D65-4D62-9D1E-52A7C0F3B803"
)

// A System is what goes on a new system disk.
type System struct {
	// ESP holds the boot partition's files, by path.
	ESP map[string][]byte
	// Root is the path of the image for slot a. Without one the slot stays empty.
	Root string
}

// CheckRoot refuses a root image that does not fit a slot.
func CheckRoot(path string) error {
	info, err := os.Stat(path)
	if err == nil && info.Size() > SlotSize {
		return fmt.Errorf("the root takes %s and a slot holds %s; add less to the image", size.Format(info.Size()), size.Format(SlotSize))
	}
	return err
}

// WriteImage writes a sparse image for disks with sectors of a size.
func (s System) WriteImage(path string, sector int64) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	if err = f.Truncate(ImageSize); err == nil {
		err = s.write(f, ImageSize, sector)
	}
	return errors.Join(err, f.Close())
}

// write puts the partition table last, so that half a disk does not boot.
func (s System) write(f *os.File, diskSize, sector int64) error {
	if s.Root != "" {
		if err := CheckRoot(s.Root); err != nil {
			return err
		}
		if err := copyFile(io.NewOffsetWriter(f, slotStart), s.Root, SlotSize); err != nil {
			return fmt.Errorf("write slot a: %w", err)
		}
	}
	if err := writeESP(f, sector, s.ESP); err != nil {
		return fmt.Errorf("write the ESP: %w", err)
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return writeTable(f, diskSize, sector, "", []*gpt.Partition{
		partition(1, "esp", gpt.EFISystemPartition, espStart, espSize, sector),
		partition(2, "kiln-a", slotType, slotStart, SlotSize, sector),
		partition(3, "kiln-b", slotType, slotStart+SlotSize, SlotSize, sector),
	})
}

// copyFile copies at most so much, in pieces that suit a disk.
func copyFile(to io.Writer, from string, most int64) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	_, err = io.CopyBuffer(struct{ io.Writer }{to}, io.LimitReader(source, most), make([]byte, mib))
	return err
}

func partition(index int, name string, kind gpt.Type, start, length, sector int64) *gpt.Partition {
	return &gpt.Partition{
		Index: index, Name: name, Type: kind,
		Start: uint64(start / sector), End: uint64((start+length)/sector - 1), Size: uint64(length),
	}
}

// writeTable chooses a random GUID wherever none is given.
func writeTable(f *os.File, diskSize, sector int64, guid string, partitions []*gpt.Partition) error {
	table := &gpt.Table{
		LogicalSectorSize: int(sector), PhysicalSectorSize: int(sector), ProtectiveMBR: true, GUID: guid, Partitions: partitions,
	}
	if err := table.Write(f, diskSize); err != nil {
		return fmt.Errorf("write the partition table: %w", err)
	}
	return nil
}

// earlierData returns the type of the partition in which an earlier installation had its data,
// if such a one starts where a system disk's would. Otherwise it is empty.
func earlierData(disk io.ReaderAt) (gpt.Type, error) {
	head := make([]byte, 8192)
	if _, err := disk.ReadAt(head, dataStart); errors.Is(err, io.EOF) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	has := func(offset int, text string) bool { return bytes.HasPrefix(head[offset:], []byte(text)) }
	switch {
	case has(0, "XFSB") && has(108, dataLabel+"\x00"), has(0, "LUKS\xba\xbe") && has(24, dataLabel+"\x00"):
		return dataType, nil
	case has(4096, "\xfc\x4e\x2b\xa9") && has(4096+32, arrayName+"\x00"):
		return memberType, nil
	}
	return "", nil
}

// relistData puts that partition back in the table, if there is one. It ends with the disk, or
// where a partition that a provisioning system has added begins.
func relistData(f *os.File, diskSize, sector int64) (found bool, err error) {
	kind, err := earlierData(f)
	if kind == "" {
		return false, err
	}
	table, err := gpt.Read(f, int(sector), int(sector))
	if err != nil {
		return false, err
	}
	const backupTable = 128 * 128 // and its header
	index, end := 0, diskSize-backupTable-sector
	for _, p := range table.Partitions {
		if index = max(index, p.Index+1); int64(p.End)*sector >= dataStart {
			end = min(end, int64(p.Start)*sector)
		}
	}
	if end < dataStart+minDataSize {
		return false, errors.New("another partition of the system disk lies over the data of an earlier installation; it is left as it is")
	}
	data := partition(index, dataLabel, kind, dataStart, end-dataStart, sector)
	return true, writeTable(f, diskSize, sector, table.GUID, append(table.Partitions, data))
}

// isBlank reports whether both ends of a disk are as a new one's. Partition
// tables, file systems, RAID and volume managers all mark one or the other.
func (d Disk) isBlank() (bool, error) {
	disk, err := os.Open(d.Path)
	if err != nil {
		return false, err
	}
	defer disk.Close()
	end := make([]byte, mib)
	for _, offset := range []int64{0, d.Size - mib} {
		if _, err := disk.ReadAt(end, offset); err != nil {
			return false, err
		}
		// Some flash reads as ones where it was never written.
		if bytes.Count(end, []byte{0}) != mib && bytes.Count(end, []byte{0xff}) != mib {
			return false, nil
		}
	}
	return true, nil
}
