// Package kernel provides the Linux kernel that guests boot, and its initramfs.
//
// The tuned kernel is compiled from the fragments in the config folder. Until
// it has been, Debian's cloud kernel stands in. Both are kept in the cache
// folder, which any number of processes may share.
package kernel

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
)

const (
	flavorTuned  = "tuned"
	flavorStock  = "stock"
	flavorCustom = "custom"
)

// A Kernel is a guest kernel on disk.
type Kernel struct {
	// Flavor is "tuned", "stock" or "custom".
	Flavor string
	// Release is what `uname -r` prints in the guest.
	Release string
	// Path is the absolute path of the uncompressed ELF image.
	Path string
	// Modules are the paths of the uncompressed modules that a guest must
	// load, in order.
	Modules []string
}

// Options say where kernels come from and are kept. The zero value works.
type Options struct {
	// CacheDir defaults to KILN_CACHE_DIR, or else kiln in the user's cache.
	CacheDir string
	// Source is a tarball of Linux for Build to use instead of Debian's package.
	Source string
	// Progress, if not nil, is told of each slow step.
	Progress func(line string)
}

func (o Options) report(format string, args ...any) {
	if o.Progress != nil {
		o.Progress(fmt.Sprintf(format, args...))
	}
}

// Find returns the tuned kernel if the cache has one for this version's
// configuration, and else Stock. It uses the network only if neither is cached.
func Find(ctx context.Context, o Options) (*Kernel, error) {
	if k := Tuned(o); k != nil {
		return k, nil
	}
	return Stock(ctx, o)
}

// Tuned returns the kernel that Build last returned for this version's
// configuration, or nil if the cache has none.
func Tuned(o Options) *Kernel {
	root, err := o.root()
	if err != nil {
		return nil
	}
	name, err := os.Readlink(filepath.Join(root, tunedName()))
	if err != nil {
		return nil
	}
	return load(filepath.Join(root, name))
}

// Open returns the user's own kernel, which must be an uncompressed x86-64 ELF
// image with its drivers built in.
func Open(path string) (*Kernel, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	release, err := readRelease(path)
	if err != nil {
		return nil, err
	}
	return &Kernel{Flavor: flavorCustom, Release: release, Path: path}, nil
}

var banner = regexp.MustCompile(`Linux version (\d+\.\d+[!-~]*) \(`)

// readRelease checks that path is a kernel, and returns the release in its banner.
func readRelease(path string) (string, error) {
	if info, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("open kernel: %w", err)
	} else if !info.Mode().IsRegular() {
		return "", fmt.Errorf("kernel %s is not a file; name the vmlinux itself", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("open kernel: %w", err)
	}
	defer f.Close()

	head := make([]byte, bzHeaderSize)
	if n, _ := f.ReadAt(head, 0); isBzImage(head[:n]) {
		return "", fmt.Errorf("kernel %s is a compressed bzImage; use the ELF vmlinux from the same build, or unpack it with Linux's scripts/extract-vmlinux", path)
	}
	image, err := elf.NewFile(f)
	if err != nil {
		return "", fmt.Errorf("kernel %s is not an intact ELF file; use the vmlinux at the top of a kernel build", path)
	}
	if image.Machine != elf.EM_X86_64 {
		return "", fmt.Errorf("kernel %s is for %v; guests are x86-64", path, image.Machine)
	}
	for _, p := range image.Progs {
		// Linux is linked in the upper half of the address space.
		if p.Type != elf.PT_LOAD || p.Vaddr < 1<<63 {
			continue
		}
		segment, err := io.ReadAll(p.Open())
		if err != nil {
			return "", fmt.Errorf("read kernel %s: %w", path, err)
		}
		if i := bytes.Index(segment, []byte("Linux version ")); i >= 0 {
			if m := banner.FindSubmatch(segment[i:]); m != nil {
				return string(m[1]), nil
			}
		}
	}
	return "", fmt.Errorf("%s is an ELF file but not a Linux kernel; use the vmlinux at the top of a kernel build", path)
}

func checkArchitecture() error {
	if runtime.GOARCH != "amd64" {
		return errors.New("guest kernels exist for x86-64 hosts only, and this host is " + runtime.GOARCH)
	}
	return nil
}
