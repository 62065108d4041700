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
	slotType gpt.Type = "6B696C6E-736C-4F74-9D1E-52A7C0F3B801"
	dataType gpt.Type = "6B696C6E-6461-4A61-9D1E-52A7C0F3B802"
)

// A System is what goes on a new system disk.
type System struct {
	// ESP holds the boot partition's files, by path.
	ESP map[string][]byte
	// Root is the path of the image for slot a.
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

// WriteImage writes a sparse disk image for 512-byte sectors.
func (s System) WriteImage(path string) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	if err = f.Truncate(ImageSize); err == nil {
		err = s.write(f, ImageSize, 512)
	}
	return errors.Join(err, f.Close())
}

// write puts the partition table last, so that half a disk does not boot.
func (s System) write(f *os.File, diskSize, sector int64) error {
	if err := CheckRoot(s.Root); err != nil {
		return err
	}
	root, err := os.Open(s.Root)
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := io.CopyBuffer(io.NewOffsetWriter(f, slotStart), struct{ io.Reader }{root}, make([]byte, mib)); err != nil {
		return fmt.Errorf("write slot a: %w", err)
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

// holdsKilnData reports whether the XFS or LUKS2 volume of an earlier
// installation starts where a system disk has its data.
func holdsKilnData(disk io.ReaderAt) (bool, error) {
	head := make([]byte, 4096)
	if _, err := disk.ReadAt(head, dataStart); errors.Is(err, io.EOF) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	is := func(magic string, labelAt int) bool {
		return bytes.HasPrefix(head, []byte(magic)) && bytes.HasPrefix(head[labelAt:], []byte(dataLabel+"\x00"))
	}
	return is("XFSB", 108) || is("LUKS\xba\xbe", 24), nil
}

// relistData puts such a volume back in the partition table, if there is one.
func relistData(f *os.File, diskSize, sector int64) (found bool, err error) {
	if found, err = holdsKilnData(f); !found {
		return false, err
	}
	table, err := gpt.Read(f, int(sector), int(sector))
	if err != nil {
		return false, err
	}
	if len(table.Partitions) != 3 {
		return false, fmt.Errorf("the system disk has %d partitions, none of which is known as the data partition; it is left as it is", len(table.Partitions))
	}
	const backupTable = 128 * 128 // and its header
	data := partition(4, dataLabel, dataType, dataStart, diskSize-backupTable-sector-dataStart, sector)
	return true, writeTable(f, diskSize, sector, table.GUID, append(table.Partitions, data))
}

// isBlank reports whether both ends of a disk are as a new one's. Partition
// tables, file systems, RAID and volume managers all mark one or the other.
func isBlank(disk io.ReaderAt, diskSize int64) (bool, error) {
	end := make([]byte, mib)
	for _, offset := range []int64{0, diskSize - mib} {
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
