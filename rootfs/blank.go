package rootfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/kilnvm/kiln/internal/sparse"
)

const (
	blockSize = 4096
	minBlank  = 16 << 20
	maxBlank  = 8 << 40
)

// blankFeatures is the whole list, so that the host's mke2fs.conf has no say.
// Each sandbox copies the disk, so it has no room for online growth and no
// backup superblocks.
const blankFeatures = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2," +
	"large_file,huge_file,dir_nlink,extra_isize,metadata_csum"

// Blank makes an empty, writable, journalled ext4 file system of size bytes
// (16 MiB to 8 TiB) at path, which appears whole or not at all. The file is
// almost all holes, and a guest that mounts it has nothing left to initialise.
// Blank needs mke2fs.
func Blank(ctx context.Context, path string, size int64) error {
	if size < minBlank || size > maxBlank {
		return fmt.Errorf("a disk must have between 16 MiB and 8 TiB, not %d bytes", size)
	}
	size -= size % blockSize
	return publish(path, func(out *os.File) error {
		made, err := sparse.Scratch(filepath.Dir(path))
		if err != nil {
			return err
		}
		defer made.Close()
		if err := made.Truncate(size); err != nil {
			return err
		}
		if err := mke2fs(ctx, made, size); err != nil {
			return err
		}
		// What mke2fs leaves allocated depends on its version and on the host's file system.
		return sparse.Copy(out, made, blockSize)
	})
}

func mke2fs(ctx context.Context, f *os.File, size int64) error {
	var program string
	for _, candidate := range []string{"mke2fs", "/usr/sbin/mke2fs", "/sbin/mke2fs"} {
		if program, _ = exec.LookPath(candidate); program != "" {
			break
		}
	}
	if program == "" {
		return errors.New("mke2fs is not installed; install the package e2fsprogs")
	}
	journalMiB := min(max(size>>26, 4), 64)
	// mke2fs discards a file by punching holes. It then knows that the inode
	// tables are zero, and marks them so without writing them.
	cmd := exec.CommandContext(ctx, program, "-q", "-F", "-t", "ext4", "-T", "default", "-O", blankFeatures,
		"-b", strconv.Itoa(blockSize), "-I", "256", "-i", "8192", "-m", "0", "-J", fmt.Sprintf("size=%d", journalMiB),
		"-E", "discard,lazy_itable_init=0,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0", "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{f}
	if output, err := cmd.CombinedOutput(); ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		return fmt.Errorf("mke2fs: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}
