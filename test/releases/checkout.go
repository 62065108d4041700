package releases

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/kilnvm/kiln/internal/cache"
)

// commits has the commit of each release, by its number.
var commits = map[int]string{1: "1956c6b9eccea024104b3b16ebfc78620b826cc0"}

// Checkout returns a folder in the cache that has a release's source, and its programs in
// bin. The first call makes it from the git history of the working folder.
func Checkout(ctx context.Context, number int) (dir string, err error) {
	root, err := cache.Dir()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(root, "releases", strconv.Itoa(number))
	unlock, err := cache.Lock(ctx, dir)
	if err != nil {
		return "", err
	}
	defer unlock()
	if _, err := os.Stat(filepath.Join(dir, "bin")); err == nil {
		return dir, nil
	}
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	build := exec.CommandContext(ctx, "sh", "-ec", `
		git clone --quiet --no-checkout "$(git rev-parse --git-common-dir)" "$1"
		cd "$1"
		git checkout --quiet --detach "$2"
		CGO_ENABLED=0 go build -ldflags='-s -w' -o dist/bin/ ./cmd/...
		mv dist/bin bin`, "sh", dir, commits[number])
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build release %d from git history, which a shallow clone gets by `git fetch --unshallow`: %w\n%s", number, err, output)
	}
	return dir, nil
}
