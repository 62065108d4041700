package kernel

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/kilnvm/kiln/internal/debian/debiantest"
)

// smallELF returns a file whose one segment, at addr, is also its .modinfo section.
func smallELF(machine elf.Machine, addr uint64, content string) []byte {
	const names, start = "\x00.modinfo\x00", 64 + 56 + 3*64
	size := uint64(len(content))
	var out bytes.Buffer
	for _, part := range []any{
		elf.Header64{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Type: uint16(elf.ET_EXEC), Machine: uint16(machine), Version: 1,
			Phoff: 64, Phentsize: 56, Phnum: 1, Shoff: 64 + 56, Shentsize: 64, Shnum: 3, Shstrndx: 2,
		},
		elf.Prog64{Type: uint32(elf.PT_LOAD), Off: start, Vaddr: addr, Filesz: size},
		elf.Section64{},
		elf.Section64{Name: 1, Type: uint32(elf.SHT_PROGBITS), Off: start, Size: size},
		elf.Section64{Type: uint32(elf.SHT_STRTAB), Off: start + size, Size: uint64(len(names))},
		[]byte(content + names),
	} {
		_ = binary.Write(&out, binary.LittleEndian, part)
	}
	return out.Bytes()
}

const kernelAddress = 0xffffffff81000000

func vmlinux(release string) []byte {
	return smallELF(elf.EM_X86_64, kernelAddress, "Linux version %s (\x00Linux version "+release+" (kiln@kiln)")
}

func bzImage(image []byte) []byte {
	encoder, _ := zstd.NewWriter(nil)
	payload := binary.LittleEndian.AppendUint32(encoder.EncodeAll(image, nil), uint32(len(image)))
	head := make([]byte, 2*512+100)
	head[bzSetupSectors] = 1
	copy(head[bzMagic:], "HdrS")
	binary.LittleEndian.PutUint32(head[bzPayloadOffset:], 100)
	binary.LittleEndian.PutUint32(head[bzPayloadLength:], uint32(len(payload)))
	return append(append(head, payload...), "decompressor"...)
}

func tempFile(t *testing.T, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, content, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("error = %v, want %q", err, text)
	}
}

// emptyCache returns options for a test that must end with no unfinished entry.
func emptyCache(t *testing.T) Options {
	if runtime.GOARCH != "amd64" {
		t.Skip("guest kernels exist for x86-64 only")
	}
	o := Options{CacheDir: t.TempDir()}
	t.Cleanup(func() {
		for _, pattern := range []string{"*.partial", "*/work", ".download-*"} {
			if left, _ := filepath.Glob(filepath.Join(o.CacheDir, "kernel", pattern)); len(left) > 0 {
				t.Errorf("left behind: %v", left)
			}
		}
	})
	return o
}

func TestOpen(t *testing.T) {
	path := tempFile(t, "vmlinux", vmlinux("6.1.0-mine+"))
	if k, err := Open(path); err != nil || k.Flavor != "custom" || k.Release != "6.1.0-mine+" || k.Path != path {
		t.Errorf("got %+v, %v", k, err)
	}
	for want, path := range map[string]string{
		"no such file":       filepath.Join(t.TempDir(), "absent"),
		"not a file":         t.TempDir(),
		"not an intact ELF":  tempFile(t, "empty", nil),
		"intact ELF":         tempFile(t, "short", vmlinux("6.1.0")[:150]),
		"bzImage":            tempFile(t, "vmlinuz", bzImage(vmlinux("6.1.0"))),
		"EM_AARCH64":         tempFile(t, "arm", smallELF(elf.EM_AARCH64, kernelAddress, "")),
		"not a Linux kernel": tempFile(t, "program", smallELF(elf.EM_X86_64, 0x400000, "Linux version 6.1.0 (")),
	} {
		_, err := Open(path)
		wantError(t, err, want)
	}
}

const moduleDir = "/usr/lib/modules/6.12.1-cloud/"

// serveStock serves a cloud kernel with tun built in, after change has seen it.
func serveStock(t *testing.T, change func(files map[string][]byte)) *debiantest.Mirror {
	files := map[string][]byte{
		"/boot/vmlinuz-6.12.1-cloud":  bzImage(vmlinux("6.12.1-cloud")),
		moduleDir + "modules.builtin": []byte("kernel/drivers/net/tun.ko\n"),
	}
	for _, name := range append([]string{"unwanted", "net_failover", "inet_diag"}, stockModules...) {
		depends := map[string]string{"virtio_net": "net_failover", "tcp_diag": "inet_diag"}[name]
		files[moduleDir+name+".ko.xz"] = debiantest.XZ(t, smallELF(elf.EM_X86_64, 0, "depends="+depends+"\x00"))
	}
	delete(files, moduleDir+"tun.ko.xz")
	change(files)
	return debiantest.Serve(t,
		debiantest.Package{Name: stockPackage, Version: "6.12.1-1", Depends: "linux-image-6.12.1-cloud (= 6.12.1-1)"},
		debiantest.Package{Name: "linux-image-6.12.1-cloud", Version: "6.12.1-1", Files: files})
}

func TestStockIsFetchedOnceAndMended(t *testing.T) {
	o, mirror := emptyCache(t), serveStock(t, func(map[string][]byte) {})
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			if _, err := Find(t.Context(), o); err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	once := mirror.Requests()

	k, err := Find(t.Context(), o)
	if err != nil || mirror.Requests() != once {
		t.Fatalf("cached: %v, with %d requests", err, mirror.Requests()-once)
	}
	image, _ := os.ReadFile(k.Path)
	if k.Flavor != "stock" || k.Release != "6.12.1-cloud" || !bytes.Equal(image, vmlinux(k.Release)) {
		t.Errorf("got %+v", k)
	}
	if len(k.Modules) != len(stockModules)+1 || filepath.Base(k.Modules[2]) != "net_failover.ko" || filepath.Base(k.Modules[3]) != "virtio_net.ko" {
		t.Errorf("modules = %v", k.Modules)
	}

	if err := os.Remove(k.Modules[1]); err != nil {
		t.Fatal(err)
	}
	if _, err := Stock(t.Context(), o); err != nil || mirror.Requests() != 2*once {
		t.Errorf("mending: %v, with %d requests; four callers at once made %d", err, mirror.Requests()-once, once)
	}
}

func TestStockRefusesAPackageThatWouldNotBoot(t *testing.T) {
	const image, overlay = "/boot/vmlinuz-6.12.1-cloud", moduleDir + "overlay.ko.xz"
	for want, change := range map[string]func(map[string][]byte){
		"no vmlinuz":                         func(f map[string][]byte) { delete(f, image) },
		"cut short":                          func(f map[string][]byte) { f[image] = f[image][:1150] },
		"overlay is missing":                 func(f map[string][]byte) { delete(f, overlay) },
		"overlay: the module xyz is missing": func(f map[string][]byte) { f[overlay] = smallELF(elf.EM_X86_64, 0, "depends=xyz") },
	} {
		t.Run(want, func(t *testing.T) {
			serveStock(t, change)
			_, err := Stock(t.Context(), emptyCache(t))
			wantError(t, err, want)
		})
	}
}
