package host

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/klauspost/compress/zstd"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
)

const (
	rawFile  = "kiln.raw"
	sumsFile = "SHA256SUMS"
)

// installArguments make a boot the installer's.
const installArguments = "systemd.unit=kiln-install.target kiln.install"

// ipxeScript takes the kernel's command line. Old iPXE needs the initrd= in it.
const ipxeScript = `#!ipxe
# Set kiln-config to the URL of the host config before chaining to this file,
# and kiln-arguments to any further arguments for the kernel.
isset ${kiln-config} && set kiln-argument kiln.config=${kiln-config} ||
kernel vmlinuz initrd=initrd %s %s ${kiln-argument} ${kiln-arguments}
initrd initrd
boot
`

// writeOutputs writes SHA256SUMS last, so only a whole build has it.
func (b *build) writeOutputs(ctx context.Context) error {
	system, err := b.system()
	if err != nil {
		return err
	}
	out := func(name string) string { return filepath.Join(b.Dir, name) }
	wants := func(o Output) bool { return slices.Contains(b.Only, o) }
	files := []struct {
		name   string
		wanted bool
		write  func(f *os.File) error
	}{
		{rawFile, wants(Raw) || wants(Compressed), func(f *os.File) error { return system.WriteImage(f.Name(), b.SectorSize) }},
		{rawFile + ".zst", wants(Compressed), func(f *os.File) error { return compress(f, out(rawFile)) }},
		{"kiln.bundle", wants(Bundle), func(f *os.File) error {
			return bootslot.WriteBundle(f, b.key, b.release, b.work("kernel.efi"), system.Root)
		}},
		{"netboot/vmlinuz", wants(Netboot), func(f *os.File) error { return copyTo(f, b.work("vmlinuz")) }},
		{"netboot/initrd", wants(Netboot), func(f *os.File) error { return b.writeInstaller(ctx, f, system) }},
		{"netboot/install.efi", wants(Netboot) && b.secureBoot != nil, func(f *os.File) error { return copyTo(f, b.work("install.efi")) }},
		{"netboot/boot.ipxe", wants(Netboot), func(f *os.File) error {
			line, err := os.ReadFile(b.work("cmdline"))
			if err == nil {
				_, err = fmt.Fprintf(f, ipxeScript, bytes.TrimSpace(line), installArguments)
			}
			return err
		}},
		{"packages.tsv", true, func(f *os.File) error { return copyTo(f, filepath.Join(b.trees.dir, "packages.tsv")) }},
		{"release.json", true, func(f *os.File) error { return json.NewEncoder(f).Encode(b.release) }},
	}
	_ = os.Remove(out(sumsFile))
	for _, file := range files {
		_ = os.Remove(out(file.name))
	}
	var sums []byte
	for _, file := range files {
		if !file.wanted {
			continue
		}
		b.Progress("writing " + out(file.name))
		sum, err := create(out(file.name), file.write)
		if err := errors.Join(err, ctx.Err()); err != nil {
			_ = os.Remove(out(file.name))
			return fmt.Errorf("write %s: %w", out(file.name), err)
		}
		if file.name == rawFile && !wants(Raw) {
			defer os.Remove(out(rawFile))
		} else {
			sums = fmt.Appendf(sums, "%x  %s\n", sum, file.name)
		}
	}
	return os.WriteFile(out(sumsFile), sums, 0o644)
}

// system returns what a new disk gets.
func (b *build) system() (s hostdisk.System, err error) {
	loader, loaderErr := os.ReadFile(b.work("loader.efi"))
	kernel, kernelErr := os.ReadFile(b.work("kernel.efi"))
	keys, keysErr := os.ReadDir(b.work("keys"))
	s.Root = b.work("root.img")
	s.ESP, err = bootslot.FirstFiles(b.release, loader, kernel)
	if err := errors.Join(err, loaderErr, kernelErr, keysErr); err != nil {
		return s, err
	}
	for _, key := range keys {
		if s.ESP["loader/keys/auto/"+key.Name()], err = os.ReadFile(b.work("keys/" + key.Name())); err != nil {
			return s, err
		}
	}
	s.ESP["curtin/curtin-hooks"] = []byte(script("curtin_hooks.py"))
	if b.config != nil {
		s.ESP[hostconfig.ESPFile] = b.config
	}
	return s, hostdisk.CheckRoot(s.Root)
}

// writeInstaller writes the initramfs with the system added, as hostdisk.Payload
// reads it. It leaves the signed form of both beside it.
func (b *build) writeInstaller(ctx context.Context, w io.Writer, s hostdisk.System) error {
	work, err := os.OpenRoot(b.trees.work)
	if err != nil {
		return err
	}
	defer work.Close()
	for name, content := range s.ESP {
		if err := (tree{work}).put("payload/esp/"+name, 0o600, bytes.NewReader(content)); err != nil {
			return err
		}
	}
	if err := b.trees.inTools(ctx, script("installer"), "ARGUMENTS="+installArguments); err != nil {
		return err
	}
	return copyTo(w, b.work("installer.initrd"))
}

// create has write fill a new file, and returns the file's SHA-256.
func create(path string, write func(*os.File) error) ([]byte, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	f, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(write(f), f.Close()); err != nil {
		return nil, err
	}
	sum := sha256.New()
	err = copyTo(sum, path)
	return sum.Sum(nil), err
}

func compress(w io.Writer, path string) error {
	packed, err := zstd.NewWriter(w)
	if err != nil {
		return err
	}
	return errors.Join(copyTo(packed, path), packed.Close())
}

func copyTo(w io.Writer, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	_, err = io.Copy(w, f)
	return errors.Join(err, f.Close())
}
