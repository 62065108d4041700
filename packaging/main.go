// Command packaging makes the Debian package and the tarball, or else the container images, from
// programs that have been built. `make deb` and `make images` are the usual ways in.
package main

import (
	"context"
	"debug/buildinfo"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/kilnvm/kiln/internal/doctor"
	"github.com/kilnvm/kiln/internal/hostcheck"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/kernel"
)

var (
	bin     = flag.String("bin", "bin", "take kiln and kiln-guest from this folder")
	out     = flag.String("out", "dist", "write to this folder")
	version = flag.String("version", "", "the package's version (default: the one that Go recorded in kiln)")
	tarball = flag.Bool("tarball", true, "also make the tarball")
	images  = flag.Bool("images", false, "make the container images instead")
	push    = flag.String("push", "", "also push the images to this registry and path")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		say(err.Error())
		os.Exit(1)
	}
}

func say(line string) { fmt.Fprintln(os.Stderr, line) }

func run(ctx context.Context) error {
	info, err := buildinfo.ReadFile(filepath.Join(*bin, "kiln"))
	if err != nil {
		return fmt.Errorf("%w; run `make build` first", err)
	}
	if *version == "" {
		*version = debianVersion(info.Main.Version)
	}
	if !versionPattern.MatchString(*version) {
		return fmt.Errorf("%q is not a Debian version; write one like 1.2.3 or 1.2.3~rc1", *version)
	}
	programs, err := gather(ctx)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(*out, 0o755); err != nil {
		return err
	}
	// The modes of what is packed must not depend on who packs it.
	syscall.Umask(0o022)
	work, err := os.MkdirTemp(*out, ".work-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	if *images {
		return makeImages(ctx, work, programs)
	}
	for _, suite := range hostcheck.Suites {
		if programs["usr/lib/kiln/"+suite] = filepath.Join(*bin, suite); !hostinfo.IsStatic(filepath.Join(*bin, suite)) {
			return fmt.Errorf("%s has no %s; run `make suites` first", *bin, suite)
		}
	}
	name := "kiln-" + *version
	tree := filepath.Join(work, name)
	if err := layOut(tree, programs); err != nil {
		return err
	}
	if *tarball {
		if err := pack(ctx, filepath.Join(*out, name+"-linux-amd64.tar.gz"), func(file string) []string {
			return []string{"tar", "--sort=name", "--owner=0", "--group=0", "--numeric-owner", "-czf", file, "-C", work, name}
		}); err != nil {
			return err
		}
	}
	if err := addControl(tree, *version); err != nil {
		return err
	}
	return pack(ctx, filepath.Join(*out, "kiln_"+*version+"_amd64.deb"), func(file string) []string {
		return []string{"dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", tree, file}
	})
}

var versionPattern = regexp.MustCompile(`^[0-9][A-Za-z0-9.+~]*$`)

// debianVersion keeps Go's order, in which a version with a hyphen comes before the
// same one without.
func debianVersion(module string) string {
	if !strings.HasPrefix(module, "v") {
		return "0~devel"
	}
	return strings.ReplaceAll(module[1:], "-", "~")
}

// gather returns the files that are not in the repository, by their place on a host.
func gather(ctx context.Context) (map[string]string, error) {
	firecracker, err := hostinfo.FindFirecracker("")
	if errors.Is(err, hostinfo.ErrNoFirecracker) {
		if err = doctor.Fix(ctx, doctor.Options{Progress: say}, doctor.NeedFirecracker); err == nil {
			firecracker, err = hostinfo.FindFirecracker("")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("there is no Firecracker to pack (%w); set KILN_FIRECRACKER to one with its jailer beside it", err)
	}
	if !firecracker.Static {
		return nil, fmt.Errorf("%s is dynamically linked and cannot run in a jail; use the official release", firecracker.Path)
	}
	options := kernel.Options{Progress: say}
	tuned := kernel.Tuned(options)
	if tuned == nil {
		if err = doctor.Fix(ctx, doctor.Options{Progress: say}, doctor.NeedKernel); err == nil {
			tuned, err = kernel.Build(ctx, options)
		}
		if err != nil {
			return nil, err
		}
	}
	say(fmt.Sprintf("Packing Kiln %s with Firecracker %s and the guest kernel %s", *version, firecracker.Version, tuned.Release))
	return map[string]string{
		"usr/bin/kiln":             filepath.Join(*bin, "kiln"),
		"usr/bin/kiln-guest":       filepath.Join(*bin, "kiln-guest"),
		"usr/lib/kiln/firecracker": firecracker.Path,
		"usr/lib/kiln/jailer":      firecracker.Jailer,
		"usr/lib/kiln/vmlinux":     tuned.Path,
	}, nil
}
