package main

import (
	"context"
	"crypto/sha256"
	"embed"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/kilnvm/kiln/internal/cache"
)

// recipe is all that decides an image's content, apart from Debian's updates.
//
//go:embed image
var recipe embed.FS

// The files that image/build leaves.
const (
	kernelFile = "vmlinux"
	initrdFile = "initrd"
	rootFile   = "root.ext4"
	qemuPrefix = "qemu/usr"
)

// ensureImage returns the folder of the lab's image, and builds it if the
// cache has none for this recipe.
func ensureImage(ctx context.Context, progress io.Writer) (string, error) {
	dir, err := cache.Dir()
	if err != nil {
		return "", err
	}
	key, err := recipeKey()
	if err != nil {
		return "", err
	}
	image := filepath.Join(dir, "lab", key)
	if _, err := os.Stat(image); err == nil {
		return image, nil
	}
	fmt.Fprintf(progress, "lab: building %s; this takes about two minutes, once\n", image)
	unlock, err := cache.Lock(ctx, image)
	if err != nil {
		return "", err
	}
	defer unlock()
	if _, err := os.Stat(image); err == nil {
		return image, nil
	}
	if err := buildImage(ctx, image); err != nil {
		return "", fmt.Errorf("build the image: %w", err)
	}
	return image, nil
}

func recipeKey() (string, error) {
	sum := sha256.New()
	err := fs.WalkDir(recipe, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := recipe.ReadFile(name)
		fmt.Fprintf(sum, "%q %q\n", name, content)
		return err
	})
	return fmt.Sprintf("%x", sum.Sum(nil)[:8]), err
}

// buildImage makes the folder image appear whole or not at all.
func buildImage(ctx context.Context, image string) error {
	if _, err := program("mmdebstrap", "mmdebstrap"); err != nil {
		return err
	}
	work := image + ".partial"
	if err := os.RemoveAll(work); err != nil {
		return err
	}
	defer os.RemoveAll(work)
	if err := os.CopyFS(work, recipe); err != nil {
		return err
	}
	var log tail
	cmd := exec.CommandContext(ctx, "sh", "image/build")
	cmd.Dir, cmd.Stdout, cmd.Stderr = work, &log, &log
	// Asked politely, mmdebstrap removes its half-made tree.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%w; its last lines:\n%s", err, &log)
	}
	// Otherwise a power cut could leave a broken image under a good name.
	syscall.Sync()
	return os.Rename(filepath.Join(work, "out"), image)
}
