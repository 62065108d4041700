package doctor

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/debian/download"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/textfile"
)

// officialReleases has a folder of assets for each version.
const officialReleases = "https://github.com/firecracker-microvm/firecracker/releases/download"

// releaseSuffix ends the name of the archive, of its folder and of each program.
var releaseSuffix = "-" + hostinfo.FirecrackerVersion + "-" + map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]

// ensureFirecracker checks the Firecracker that the user named, or else puts the
// pinned release in the cache.
func ensureFirecracker(ctx context.Context, o Options) error {
	if named := cmp.Or(o.Firecracker, os.Getenv("KILN_FIRECRACKER")); named != "" {
		_, err := hostinfo.FindFirecracker(named)
		return err
	}
	dir, err := hostinfo.FirecrackerDir()
	if err != nil {
		return err
	}
	return cache.Ensure(ctx, dir, func() bool { return checkRelease(dir) == nil }, func(partial string) error {
		if err := fetchRelease(ctx, o, partial); err != nil {
			return fmt.Errorf("get Firecracker %s: %w; KILN_FIRECRACKER_RELEASE_URL selects a mirror, and KILN_FIRECRACKER a local copy", hostinfo.FirecrackerVersion, err)
		}
		return nil
	})
}

// checkRelease returns nil if dir holds both programs of the pinned release.
func checkRelease(dir string) error {
	fc, err := hostinfo.FindFirecracker(filepath.Join(dir, "firecracker"))
	if err == nil && fc.Version != hostinfo.FirecrackerVersion {
		return fmt.Errorf("the archive holds Firecracker %s", fc.Version)
	}
	return err
}

func fetchRelease(ctx context.Context, o Options, dir string) error {
	base := strings.TrimRight(cmp.Or(os.Getenv("KILN_FIRECRACKER_RELEASE_URL"), officialReleases), "/")
	url := base + "/" + hostinfo.FirecrackerVersion + "/firecracker" + releaseSuffix + ".tgz"
	o.report("downloading Firecracker %s", hostinfo.FirecrackerVersion)
	digest, err := releaseDigest(ctx, o, dir, url)
	if err != nil {
		return err
	}
	archive, err := download.File(ctx, dir, download.Request{URL: url, SHA256: digest, MaxSize: 1 << 30, Progress: o.Progress})
	if err != nil {
		return err
	}
	defer archive.Close()
	if err := unpackRelease(archive, dir); err != nil {
		return fmt.Errorf("unpack %s: %w", path.Base(url), err)
	}
	return checkRelease(dir)
}

// releaseDigest returns the SHA-256 that the archive at url must have.
func releaseDigest(ctx context.Context, o Options, scratch, url string) (string, error) {
	origin := "KILN_FIRECRACKER_SHA256"
	text := os.Getenv(origin)
	if text == "" {
		data, err := download.Bytes(ctx, scratch, download.Request{URL: url + ".sha256.txt", MaxSize: 4096, Progress: o.Progress})
		if err != nil {
			return "", err
		}
		origin, text = "the release's checksum file", string(textfile.Decode(data))
	}
	// sha256sum follows the digest with the file's name.
	if words := strings.Fields(text); len(words) > 0 {
		digest := strings.TrimPrefix(words[0], "sha256:")
		if raw, err := hex.DecodeString(digest); err == nil && len(raw) == 32 {
			return digest, nil
		}
	}
	return "", fmt.Errorf("%s holds no SHA-256 digest of 64 hex digits", origin)
}

// unpackRelease writes the two programs to dir under their plain names.
func unpackRelease(archive io.Reader, dir string) error {
	tarball, err := gzip.NewReader(archive)
	if err != nil {
		return err
	}
	wanted := map[string]string{"firecracker" + releaseSuffix: "firecracker", "jailer" + releaseSuffix: "jailer"}
	for files := tar.NewReader(tarball); len(wanted) > 0; {
		h, err := files.Next()
		if errors.Is(err, io.EOF) {
			return errors.New("it lacks firecracker or jailer")
		}
		if err != nil {
			return err
		}
		name, ok := wanted[path.Base(h.Name)]
		if !ok || h.Typeflag != tar.TypeReg {
			continue
		}
		delete(wanted, path.Base(h.Name))
		f, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
		if err != nil {
			return err
		}
		_, err = io.Copy(f, files)
		if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
			return err
		}
	}
	return nil
}
