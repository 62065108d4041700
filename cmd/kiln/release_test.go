package main

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/releases"
)

// eachRelease shows check the file of a name from every release.
func eachRelease(t *testing.T, name string, check func(content []byte) error) {
	paths, _ := fs.Glob(releases.Files, "*/"+name)
	if paths == nil {
		t.Errorf("no release has %s", name)
	}
	for _, path := range paths {
		content, _ := releases.Files.ReadFile(path)
		if err := check(content); err != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func TestAReleasesConfigsStillRead(t *testing.T) {
	eachRelease(t, "node.toml", node.CheckConfig)
	eachRelease(t, "host.toml", func(content []byte) error {
		_, err := hostconfig.Parse("host.toml", content, node.CheckConfig)
		return err
	})
}

func TestAReleasesCommandsAndFlagsRemain(t *testing.T) {
	var now []string
	for _, cmd := range verbs(newRoot()) {
		words := strings.Fields(cmd.CommandPath())
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if words = append(words, "--"+flag.Name); flag.Shorthand != "" {
				words = append(words, "-"+flag.Shorthand)
			}
		})
		now = append(now, strings.Join(words, " "))
	}
	if dir := os.Getenv("KILN_TEST_SAMPLES"); dir != "" {
		if err := os.WriteFile(dir+"/commands.txt", []byte(strings.Join(now, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	eachRelease(t, "commands.txt", func(content []byte) error {
		for line := range strings.Lines(string(content)) {
			covers := func(present string) bool {
				return !slices.ContainsFunc(strings.Fields(line), func(word string) bool { return !slices.Contains(strings.Fields(present), word) })
			}
			if !slices.ContainsFunc(now, covers) {
				return fmt.Errorf("part of this is gone: %s", line)
			}
		}
		return nil
	})
}
