package kernel

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/debian"
	"github.com/kilnvm/kiln/internal/decompress"
)

// stockPackage depends on the current cloud kernel.
const stockPackage = "linux-image-cloud-amd64"

// stockModules give Debian's kernel what the tuned one has built in. A guest has no modprobe,
// so it loads them all, with those that they depend on.
var stockModules = strings.Fields(`
	virtio_mmio virtio_blk virtio_net virtio-rng virtio_balloon virtio_mem
	overlay fuse loop squashfs autofs4 binfmt_misc nfsv3 nfsd
	tun tcp_diag udp_diag unix_diag veth bridge br_netfilter
	nf_conntrack_netlink nft_chain_nat nft_compat nft_ct nft_fib_inet nft_limit nft_masq nft_nat nft_redir nft_reject_inet
	xt_addrtype xt_comment xt_conntrack xt_limit xt_mark xt_multiport xt_nat xt_owner xt_state xt_tcpudp xt_MASQUERADE xt_REDIRECT
	ipt_REJECT iptable_filter iptable_nat iptable_raw
`)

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

	modules := moduleSet{dir: dir, packed: map[string][]byte{}}
	var hasImage bool
	err = mirror.Walk(ctx, pkg, func(name string, content io.Reader) (err error) {
		base := path.Base(name)
		module, _, isModule := strings.Cut(base, ".ko")
		switch {
		case strings.HasPrefix(base, "vmlinuz"):
			hasImage = true
			return unpackBzImage(filepath.Join(dir, imageFile), content)
		case base == "modules.builtin":
			modules.builtin, err = io.ReadAll(content)
		case isModule:
			modules.packed[module], err = io.ReadAll(content)
		}
		return err
	})
	if err != nil {
		return manifest{}, err
	}
	if !hasImage {
		return manifest{}, fmt.Errorf("%s holds no vmlinuz", pkg.Name)
	}
	if err := modules.add(stockModules...); err != nil {
		return manifest{}, fmt.Errorf("%s: %w; use `kiln kernel build` instead", pkg.Name, err)
	}
	return manifest{Flavor: flavorStock, Source: pkg.Name + " " + pkg.Version, Modules: modules.files}, nil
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
