package main

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

const dataSize = 64 << 30

// writeDataDisk formats the disk for /data. That is quicker here than under
// emulation.
func writeDataDisk(ctx context.Context, disk *os.File) error {
	mkfs, err := program("mkfs.xfs", "xfsprogs")
	if err != nil {
		return err
	}
	if err := disk.Truncate(dataSize); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, mkfs, "-q", "-m", "reflink=1", "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{disk}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("mkfs.xfs: %w: %s", err, out)
	}
	return nil
}

// writeJobDisk writes an ext4 with the job's scripts and files. The lab mounts
// the files in place, so it pays only for the blocks that it reads, and far
// less for each than over 9p.
func writeJobDisk(disk *os.File, j *job) error {
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(archiveJob(w, j)) }()
	return tar2ext4.ConvertTarToExt4(r, disk)
}

func putName(i int) string { return fmt.Sprint("put", i) }

func archiveJob(w io.Writer, j *job) error {
	archive := tar.NewWriter(w)
	for name, script := range map[string]string{
		"setup":   j.setupScript(),
		"command": j.commandScript(),
		"finish":  j.finishScript(),
	} {
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(script))}); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, script); err != nil {
			return err
		}
	}
	for i, p := range j.puts {
		err := filepath.WalkDir(p.host, func(file string, _ fs.DirEntry, err error) error {
			if err != nil {
				return err
			}
			rel, err := filepath.Rel(p.host, file)
			if err != nil {
				return err
			}
			return archiveFile(archive, file, filepath.Join(putName(i), rel))
		})
		if err != nil {
			return fmt.Errorf("--put %s: %w", p.host, err)
		}
	}
	return archive.Close()
}

// archiveFile keeps the file's mode and time, and gives it to root.
func archiveFile(archive *tar.Writer, file, name string) error {
	info, err := os.Lstat(file)
	if err != nil {
		return err
	}
	var target string
	switch info.Mode().Type() {
	case 0, fs.ModeDir:
	case fs.ModeSymlink:
		if target, err = os.Readlink(file); err != nil {
			return err
		}
	default:
		return fmt.Errorf("%s is not a file, folder or symbolic link", file)
	}
	header, err := tar.FileInfoHeader(info, target)
	if err != nil {
		return err
	}
	header.Name, header.Uid, header.Gid = name, 0, 0
	if err := archive.WriteHeader(header); err != nil || !info.Mode().IsRegular() {
		return err
	}
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.Copy(archive, f)
	return err
}

// program finds a program, also in the folder that Debian leaves out of an
// ordinary user's PATH.
func program(name, debianPackage string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is missing; install the package %s", name, debianPackage)
}
