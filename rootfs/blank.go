package rootfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/kilnvm/kiln/internal/sparse"
)

const (
	blockSize = 4096
	minBlank  = 16 << 20
	maxBlank  = 8 << 40
)

// blankFeatures is the whole list, so that the host's mke2fs.conf has no say.
// Linux grows a mounted disk with no room reserved for that, but not one with sparse_super2.
const blankFeatures = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super," +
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
		if err := dropBackups(made, size); err != nil {
			return err
		}
		// What mke2fs leaves allocated depends on its version and on the host's file system.
		return sparse.Copy(out, made, blockSize)
	})
}

// dropBackups makes holes of the copies of the superblock and the group descriptors. Nothing reads
// them, and each sandbox would copy them.
func dropBackups(f *os.File, size int64) (err error) {
	const groupSize, descriptorSize = blockSize * 8 * blockSize, 32
	groups := (size + groupSize - 1) / groupSize
	length := blockSize + (groups*descriptorSize+blockSize-1)/blockSize*blockSize
	for _, base := range []int64{3, 5, 7} {
		for group := int64(1); group < groups; group *= base {
			err = errors.Join(err, sparse.Punch(f, group*groupSize, length))
		}
	}
	return err
}

func findTool(name string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if program, _ := exec.LookPath(candidate); program != "" {
			return program, nil
		}
	}
	return "", fmt.Errorf("%s is not installed; install the package e2fsprogs", name)
}

var libraryPath = regexp.MustCompile(`(/\S+) \(0x`)

// Resizer lists the files that it takes to run resize2fs elsewhere: itself, its libraries and their loader.
func Resizer(ctx context.Context) ([]string, error) {
	program, err := findTool("resize2fs")
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Env = []string{"LD_TRACE_LOADED_OBJECTS=1"} // as ldd does
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("list the libraries of %s: %w", program, err)
	}
	files := []string{program}
	for _, match := range libraryPath.FindAllSubmatch(output, -1) {
		files = append(files, string(match[1]))
	}
	return files, nil
}

func mke2fs(ctx context.Context, f *os.File, size int64) error {
	program, err := findTool("mke2fs")
	if err != nil {
		return err
	}
	journalMiB := min(max(size>>26, 4), 64)
	// mke2fs discards a file by punching holes. It then knows that the inode
	// tables are zero, and marks them so without writing them.
	cmd := exec.CommandContext(ctx, program, "-q", "-F", "-t", "ext4", "-T", "default", "-O", blankFeatures,
		"-b", strconv.Itoa(blockSize), "-I", "256", "-i", "8192", "-m", "0", "-J", fmt.Sprintf("size=%d", journalMiB),
		"-E", "discard,lazy_itable_init=0,lazy_journal_init=1,root_owner=0:0", "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{f}
	if output, err := cmd.CombinedOutput(); ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		return fmt.Errorf("mke2fs: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}
