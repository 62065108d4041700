package kernel

import (
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/debian"
	"github.com/kilnvm/kiln/internal/decompress"
)

// stockPackage depends on the current cloud kernel.
const stockPackage = "linux-image-cloud-amd64"

// stockModules are what a guest needs and Debian does not build in, each after
// those that it depends on.
var stockModules = []string{
	"virtio_mmio", "virtio_blk", "failover", "net_failover", "virtio_net", "overlay",
	"virtio-rng", "virtio_balloon", "tun", "inet_diag", "tcp_diag",
}

// Stock returns Debian's cloud kernel with the modules that a guest needs. It
// downloads the current one unless the cache has one.
func Stock(ctx context.Context, o Options) (*Kernel, error) {
	if err := checkArchitecture(); err != nil {
		return nil, err
	}
	root, err := o.root()
	if err != nil {
		return nil, err
	}
	name := flavorStock + "-" + key(debian.Suite, stockPackage, strings.Join(stockModules, " "))
	k, err := ensure(ctx, filepath.Join(root, name), func(dir string) (manifest, error) { return fetchStock(ctx, o, dir) })
	if err != nil {
		return nil, fmt.Errorf("get the stock kernel: %w", err)
	}
	return k, nil
}

func fetchStock(ctx context.Context, o Options, dir string) (manifest, error) {
	o.report("looking up Debian's cloud kernel")
	mirror, err := debian.Open(ctx, "amd64", dir, o.Progress)
	if err != nil {
		return manifest{}, err
	}
	pkg, err := mirror.Package(stockPackage)
	if err != nil {
		return manifest{}, err
	}
	i := slices.IndexFunc(pkg.Depends, func(name string) bool { return strings.HasPrefix(name, "linux-image-") })
	if i < 0 {
		return manifest{}, fmt.Errorf("%s depends on no kernel", stockPackage)
	}
	if pkg, err = mirror.Package(pkg.Depends[i]); err != nil {
		return manifest{}, err
	}

	var builtin []byte
	var hasImage bool
	err = mirror.Walk(ctx, pkg, func(name string, content io.Reader) (err error) {
		base := path.Base(name)
		module, _, isModule := strings.Cut(base, ".ko")
		switch {
		case strings.HasPrefix(base, "vmlinuz"):
			hasImage = true
			return unpackBzImage(filepath.Join(dir, imageFile), content)
		case base == "modules.builtin":
			builtin, err = io.ReadAll(content)
		case isModule && slices.Contains(stockModules, module):
			return unpack(filepath.Join(dir, module+".ko"), content)
		}
		return err
	})
	if err != nil {
		return manifest{}, err
	}
	if !hasImage {
		return manifest{}, fmt.Errorf("%s holds no vmlinuz", pkg.Name)
	}
	modules, err := checkModules(dir, string(builtin))
	if err != nil {
		return manifest{}, fmt.Errorf("%s: %w; use `kiln kernel build` instead", pkg.Name, err)
	}
	return manifest{Flavor: flavorStock, Source: pkg.Name + " " + pkg.Version, Modules: modules}, nil
}

// checkModules returns the files in dir to load. If Debian's configuration has
// drifted from stockModules, it is better to say so here than in a failed boot.
func checkModules(dir, builtin string) ([]string, error) {
	var files, loaded []string
	for _, module := range stockModules {
		file := module + ".ko"
		if strings.Contains(builtin, "/"+file+"\n") {
			continue
		}
		depends, err := moduleDepends(filepath.Join(dir, file))
		if errors.Is(err, os.ErrNotExist) {
			return nil, fmt.Errorf("the module %s is missing", module)
		}
		if err != nil {
			return nil, fmt.Errorf("read module %s: %w", module, err)
		}
		for _, dep := range depends {
			if !slices.Contains(loaded, dep) {
				return nil, fmt.Errorf("the module %s needs %s, which Kiln does not load before it", module, dep)
			}
		}
		files, loaded = append(files, file), append(loaded, module)
	}
	return files, nil
}

func moduleDepends(path string) ([]string, error) {
	f, err := elf.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	section := f.Section(".modinfo")
	if section == nil {
		return nil, errors.New("no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return nil, err
	}
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok && list != "" {
			return strings.Split(list, ","), nil
		}
	}
	return nil, nil
}

// Offsets in a bzImage, from the x86 boot protocol.
const (
	bzSetupSectors  = 0x1f1
	bzMagic         = 0x202
	bzPayloadOffset = 0x248
	bzPayloadLength = 0x24c
	bzHeaderSize    = 0x250
)

func isBzImage(head []byte) bool {
	return len(head) >= bzHeaderSize && string(head[bzMagic:bzMagic+4]) == "HdrS"
}

// unpackBzImage writes out the ELF image inside a bzImage. Firecracker loads
// nothing else, and an emulated guest is spared the unpacking.
func unpackBzImage(path string, r io.Reader) error {
	image, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	if !isBzImage(image) {
		return errors.New("vmlinuz is not a bzImage")
	}
	start := (int(image[bzSetupSectors])+1)*512 + int(binary.LittleEndian.Uint32(image[bzPayloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[bzPayloadLength:]))
	if end > len(image) || end-start < 8 {
		return errors.New("vmlinuz is cut short")
	}
	// The payload ends with its unpacked size, which only in gzip is a part of
	// the stream.
	if !bytes.HasPrefix(image[start:], []byte("\x1f\x8b")) {
		end -= 4
	}
	return unpack(path, bytes.NewReader(image[start:end]))
}

func unpack(path string, compressed io.Reader) error {
	r, err := decompress.NewReader(compressed)
	if err != nil {
		return err
	}
	defer r.Close()
	return writeFile(path, r)
}
