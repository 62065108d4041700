package releases

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/internal/cache"
)

// commits has the commit of each release, by its number.
var commits = map[int]string{1: "1956c6b9eccea024104b3b16ebfc78620b826cc0"}

// Checkout returns a folder in the cache that has a release's source, and its programs in
// bin. The first call makes it from the git history of the working folder.
func Checkout(ctx context.Context, number int) (dir string, err error) {
	return checkout(ctx, filepath.Join("releases", strconv.Itoa(number)), commits[number])
}

// BeforeVariable names the folder that Before has returned, for a benchmark.
const BeforeVariable = "KILN_BENCH_BEFORE_BIN"

// Before returns a folder with the programs of any commit, whose tuned kernel it leaves in the cache.
func Before(ctx context.Context, revision string) (bin string, err error) {
	output, err := exec.CommandContext(ctx, "git", "rev-parse", "--verify", revision+"^{commit}").Output()
	if err != nil {
		return "", fmt.Errorf("find the commit %s: %w", revision, err)
	}
	commit := strings.TrimSpace(string(output))
	dir, err := checkout(ctx, filepath.Join("commits", commit), commit)
	if err != nil {
		return "", err
	}
	bin = filepath.Join(dir, "bin")
	if output, err := exec.CommandContext(ctx, filepath.Join(bin, "kiln"), "kernel", "build").CombinedOutput(); err != nil {
		return "", fmt.Errorf("build the kernel of %s: %w\n%s", revision, err, output)
	}
	return bin, nil
}

func checkout(ctx context.Context, name, commit string) (dir string, err error) {
	root, err := cache.Dir()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(root, name)
	unlock, err := cache.Lock(ctx, dir)
	if err != nil {
		return "", err
	}
	defer unlock()
	fetch := filepath.Join(dir, "bin", "fetch-kernel")
	if _, err := os.Stat(fetch); err != nil {
		if err := build(ctx, dir, commit); err != nil {
			return "", err
		}
	}
	if output, err := exec.CommandContext(ctx, fetch).CombinedOutput(); err != nil {
		return "", fmt.Errorf("get the stock kernel of the commit %.7s: %w\n%s", commit, err, output)
	}
	return dir, nil
}

// fetchKernel puts a release's own stock kernel in the cache, since a test's node has no network.
const fetchKernel = `package main

import (
	"context"
	"log"

	"github.com/kilnvm/kiln/kernel"
)

func main() {
	if _, err := kernel.Stock(context.Background(), kernel.Options{}); err != nil {
		log.Fatal(err)
	}
}`

func build(ctx context.Context, dir, commit string) error {
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "sh", "-ec", `
		git clone --quiet --no-checkout "$(git rev-parse --git-common-dir)" "$1"
		cd "$1"
		git checkout --quiet --detach "$2"
		mkdir cmd/fetch-kernel
		echo "$3" >cmd/fetch-kernel/main.go
		CGO_ENABLED=0 go build -ldflags='-s -w' -o dist/bin/ ./cmd/...
		rm -r cmd/fetch-kernel
		mv dist/bin bin`, "sh", dir, commit, fetchKernel)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build the commit %.7s from git history, which a shallow clone gets by `git fetch --unshallow`: %w\n%s", commit, err, output)
	}
	return nil
}
