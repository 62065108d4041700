// Package test holds the checks of the repository as a whole.
package test

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// layers ranks the top-level folders. A package imports only its own folder and those
// of a lower rank.
var layers = map[string]int{"api": 0, "internal": 1, "rootfs": 2, "kernel": 2, "cluster": 2, "imagebuild": 3, "node": 4, "cmd": 5, "docs": 5, "packaging": 5, "test": 6}

func TestImportsPointOneWay(t *testing.T) {
	const module = "github.com/kilnvm/kiln/"
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil || len(listing) == 0 {
		t.Fatalf("go list: %v", err)
	}
	top := func(path string) string { return strings.Split(strings.TrimPrefix(path, module), "/")[0] }
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		if strings.HasSuffix(paths[0], "test") {
			continue // support for tests, which no program links
		}
		for _, imported := range paths[1:] {
			if from, to := top(paths[0]), top(imported); strings.HasPrefix(imported, module) && from != to && layers[to] >= layers[from] {
				t.Errorf("%s imports %s", paths[0], imported)
			}
		}
	}
}

func TestEveryPackageSaysWhatItIsFor(t *testing.T) {
	listing, err := exec.Command("go", "list", "-f", "{{if and .GoFiles (not .Doc)}}{{.ImportPath}} {{end}}", "../...").Output()
	if undocumented := strings.Fields(string(listing)); err != nil || len(undocumented) > 0 {
		t.Errorf("these have no package comment: %v, %v", undocumented, err)
	}
}

func TestTheArchitectureHasALineForEachFolder(t *testing.T) {
	page, err := os.ReadFile("../docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	for parent, heading := range map[string]string{"": "## Folders", "node/internal/": "### The node's parts", "internal/": "### What is shared"} {
		_, section, _ := strings.Cut(string(page), heading+"\n")
		section, _, _ = strings.Cut(section, "\n#")
		listing, err := exec.Command("git", "-C", "../"+parent, "ls-tree", "-d", "--name-only", "HEAD").Output()
		if err != nil {
			t.Fatal(err)
		}
		folders := slices.DeleteFunc(strings.Fields(string(listing)), func(name string) bool { return name[0] == '.' })
		var lines []string
		for _, match := range regexp.MustCompile("(?m)^\\| `(.*?)` \\|").FindAllStringSubmatch(section, -1) {
			lines = append(lines, match[1])
		}
		if slices.Sort(lines); !slices.Equal(lines, slices.Sorted(slices.Values(folders))) {
			t.Errorf("%q has lines for %v, and the folders are %v", heading, lines, folders)
		}
	}
}
