package hostdisk

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"

	"github.com/diskfs/go-diskfs/backend/file"
	"github.com/diskfs/go-diskfs/filesystem/fat32"
)

func writeESP(disk *os.File, sector int64, files map[string][]byte) error {
	fat, err := fat32.Create(file.New(disk, false), espSize, espStart, sector, "ESP", false)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := fat.Mkdir("/" + path.Dir(name)); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		f, err := fat.OpenFile("/"+name, os.O_CREATE|os.O_RDWR)
		if err == nil {
			// In one call, since each call walks the file's chain of clusters.
			_, err = f.Write(files[name])
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return fixParentEntries(disk)
}

// fixParentEntries corrects the ".." of each top-level folder. FAT wants cluster 0
// there, and go-diskfs writes the root's own number.
func fixParentEntries(disk *os.File) error {
	const entrySize, isFolder = 32, 0x10
	u16 := func(b []byte, at int) int64 { return int64(binary.LittleEndian.Uint16(b[at:])) }
	u32 := func(b []byte, at int) int64 { return int64(binary.LittleEndian.Uint32(b[at:])) }
	boot := make([]byte, 512)
	if _, err := disk.ReadAt(boot, espStart); err != nil {
		return err
	}
	sector := u16(boot, 11)
	clusterSize := sector * int64(boot[13])
	firstCluster := espStart + (u16(boot, 14)+int64(boot[16])*u32(boot, 36))*sector
	offsetOf := func(cluster int64) int64 { return firstCluster + (cluster-2)*clusterSize }

	root := make([]byte, clusterSize) // ample for the few names there
	if _, err := disk.ReadAt(root, offsetOf(u32(boot, 44))); err != nil {
		return err
	}
	for entry := range slices.Chunk(root, entrySize) {
		if entry[11]&isFolder == 0 {
			continue
		}
		at := offsetOf(u16(entry, 20)<<16|u16(entry, 26)) + entrySize
		parent := make([]byte, entrySize)
		if _, err := disk.ReadAt(parent, at); err != nil {
			return err
		}
		if !bytes.HasPrefix(parent, []byte(".. ")) {
			return fmt.Errorf("folder %q has no parent entry", entry[:11])
		}
		clear(parent[20:22])
		clear(parent[26:28])
		if _, err := disk.WriteAt(parent, at); err != nil {
			return err
		}
	}
	return nil
}
