package main

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/kilnvm/kiln/systemd"
)

//go:embed debian node.toml copyright
var files embed.FS

// layOut makes the files that a host gets, for the package and the tarball alike.
func layOut(tree string, programs map[string]string) error {
	failures := []error{os.CopyFS(filepath.Join(tree, "usr/lib/systemd/system"), systemd.Units)}
	for place, source := range programs {
		mode := fs.FileMode(0o755)
		if filepath.Base(place) == "vmlinux" {
			mode = 0o644
		}
		content, err := os.ReadFile(source)
		failures = append(failures, err, write(filepath.Join(tree, place), content, mode))
	}
	for place, source := range map[string]string{"etc/kiln/node.toml": "node.toml", "usr/share/doc/kiln/copyright": "copyright"} {
		content, err := files.ReadFile(source)
		failures = append(failures, err, write(filepath.Join(tree, place), content, 0o644))
	}
	return errors.Join(failures...)
}

// addControl adds what dpkg needs.
func addControl(tree, version string) error {
	var size int64
	err := filepath.Walk(tree, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			size += info.Size()
		}
		return err
	})
	entries, readErr := files.ReadDir("debian")
	failures := []error{err, readErr}
	fill := strings.NewReplacer("@VERSION@", version, "@SIZE@", fmt.Sprint(size>>10), "@ENABLED@", strings.Join(systemd.Enabled, " "))
	for _, entry := range entries {
		content, err := files.ReadFile("debian/" + entry.Name())
		text, mode := fill.Replace(string(content)), fs.FileMode(0o644)
		if strings.HasPrefix(text, "#!") {
			mode = 0o755
		}
		failures = append(failures, err, write(filepath.Join(tree, "DEBIAN", entry.Name()), []byte(text), mode))
	}
	return errors.Join(failures...)
}

func write(path string, content []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, content, mode)
}

// pack makes file appear whole or not at all, and prints its name.
func pack(ctx context.Context, file string, command func(file string) []string) error {
	partial := file + ".partial"
	defer os.Remove(partial)
	argv := command(partial)
	if output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", argv[0], err, output)
	}
	if err := os.Rename(partial, file); err != nil {
		return err
	}
	_, err := fmt.Println(file)
	return err
}
