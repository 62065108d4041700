package dockerfile_test

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/rootfs"
	img "github.com/kilnvm/kiln/test/testimage"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// scripted is a machine whose every step writes its own command to /ran, unless it has been
// given something else to answer. Real guests are in the end-to-end suite.
type scripted struct {
	t       testing.TB
	answer  []byte
	boots   int
	running bool
	steps   []protocol.Step
}

func (m *scripted) Boot(_ context.Context, disk string) error {
	m.boots, m.running = m.boots+1, true
	return os.Remove(disk)
}

func (m *scripted) Put(_ context.Context, _ string, archive io.Reader) error {
	_, err := io.Copy(io.Discard, archive)
	return err
}

func (m *scripted) Exec(_ context.Context, _ []string, input []byte, output io.Writer) (int, error) {
	m.steps = append(m.steps, protocol.Step{})
	check(m.t, json.Unmarshal(input, &m.steps[len(m.steps)-1]))
	if m.last() == "flood" {
		for range 1 << 10 {
			fmt.Fprint(output, strings.Repeat("a line of the flood\n", 1<<9))
		}
		fmt.Fprint(output, "the last words")
		return 7, nil
	}
	return 0, nil
}

func (m *scripted) last() string {
	argv := m.steps[len(m.steps)-1].Argv
	return argv[len(argv)-1]
}

func (m *scripted) Get(_ context.Context, _ string, archive io.Writer) error {
	answer := m.answer
	if answer == nil {
		answer = img.Layer{img.File("ran", m.last())}.Tar(m.t)
	}
	_, err := archive.Write(answer)
	return err
}

func (m *scripted) Stop() error {
	m.running = false
	return nil
}

// A bench is the surroundings of a series of builds.
type bench struct {
	t        *testing.T
	cacheDir string
	dockerfile.Options
	file    api.Dockerfile
	context img.Layer
	machine *scripted
	log     []string
}

func newBench(t *testing.T) *bench {
	b := &bench{t: t, cacheDir: t.TempDir(), machine: &scripted{t: t}}
	cache, err := dockerfile.OpenCache(b.cacheDir, 1<<30)
	check(t, err)
	layers := t.TempDir()
	b.Options = dockerfile.Options{
		Dir: t.TempDir(), Cache: cache, Tenant: "one", Machine: b.machine, HTTP: http.DefaultClient,
		Log: func(line string) { b.log = append(b.log, line) },
		Registry: func(host string) rootfs.Options {
			if !strings.HasPrefix(host, "127.0.0.1:") {
				t.Fatalf("the build turned to the registry %q", host)
			}
			return rootfs.Options{CacheDir: layers, Anonymous: true}
		},
	}
	return b
}

// A result has a line for each file: its name, mode and owner, and its content or target.
type result struct {
	digest string
	config api.ImageConfig
	files  string
}

// try builds, and checks that nothing is left over, whatever the outcome.
func (b *bench) try(text string) (r result, err error) {
	b.t.Helper()
	b.file.Text, b.Context, b.log, b.machine.boots, b.machine.steps = text, bytes.NewReader(b.context.Tar(b.t)), nil, 0, nil
	defer func() {
		left, _ := filepath.Glob(b.Dir + "/*")
		partial, _ := filepath.Glob(b.cacheDir + "/partial/*")
		links, _ := filepath.Glob("/proc/self/fd/*")
		for _, link := range links {
			if target, _ := os.Readlink(link); strings.HasPrefix(target, b.Dir) || strings.HasPrefix(target, b.cacheDir) {
				left = append(left, target)
			}
		}
		if len(left)+len(partial) > 0 || b.machine.running {
			b.t.Errorf("the build has left %q and %q; its machine runs: %v", left, partial, b.machine.running)
		}
	}()
	image, err := dockerfile.Build(b.t.Context(), b.file, b.Options)
	if err != nil {
		return r, err
	}
	defer image.Close()
	out := filepath.Join(b.t.TempDir(), "disk")
	if err := image.WriteDisk(b.t.Context(), out); err != nil {
		return r, err
	}
	disk, err := os.Open(out)
	check(b.t, err)
	defer disk.Close()
	tree, err := rootfs.NewTree(b.Dir, rootfs.Limits{})
	check(b.t, err)
	defer tree.Close()
	check(b.t, tree.ApplyDisk(b.t.Context(), disk))
	return result{image.Digest, image.Config, b.list(tree, "", tree.Root())}, nil
}

func (b *bench) list(tree *rootfs.Tree, path string, dir *rootfs.File) (lines string) {
	for _, name := range dir.Names() {
		f := dir.Child(name)
		content, err := io.ReadAll(tree.Open(f))
		check(b.t, err)
		lines += strings.TrimSpace(fmt.Sprintf("%s/%s %o %d:%d %s%s", path, name, f.Mode, f.UID, f.GID, content, f.Target)) + "\n"
		if f.Type == tar.TypeDir {
			lines += b.list(tree, path+"/"+name, f)
		}
	}
	return lines
}

func (b *bench) build(text string) result {
	b.t.Helper()
	r, err := b.try(text)
	check(b.t, err)
	return r
}

// taken returns the numbers of the last build's steps that were not cached.
func (b *bench) taken() (numbers string) {
	for _, line := range b.log {
		if number, _, ok := strings.Cut(line, "/"); ok && line[0] == '[' && !strings.HasSuffix(line, "(cached)") {
			numbers += number[1:]
		}
	}
	return numbers
}

func wantError(t *testing.T, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got the error %.500v, want one with %q", err, phrase)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n%v\nwant:\n%v", what, got, want)
	}
}
