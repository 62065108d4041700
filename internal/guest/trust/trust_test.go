package trust

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const public, first, second = "public root\n", "the first authority\n", "second\n"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func wantVariables(t *testing.T, root, want string) {
	t.Helper()
	if got := strings.Join(slices.Sorted(maps.Keys(Variables(root))), " "); got != want {
		t.Errorf("the variables are %q, want %q", got, want)
	}
}

func TestOneAuthorityReplacesAnother(t *testing.T) {
	for _, name := range bundles {
		root := t.TempDir()
		bundle := filepath.Join(root, name)
		check(t, write(bundle, strings.TrimSpace(public), 0o644))
		if alias := filepath.Join(root, bundles[0]); alias != bundle {
			check(t, os.MkdirAll(filepath.Dir(alias), 0o755))
			check(t, os.Symlink(bundle, alias))
		}
		for _, certificate := range []string{first, first, second} {
			check(t, Install(root, certificate))
			wantFile(t, bundle, public+certificate)
			wantFile(t, filepath.Join(root, anchor), certificate)
			wantFile(t, Variables(root)["REQUESTS_CA_BUNDLE"], public+certificate)
			wantFile(t, Variables(root)["NODE_EXTRA_CA_CERTS"], certificate)
		}
	}
}

func TestAnImageWithNoRootsLeavesProgramsTheirOwn(t *testing.T) {
	root := t.TempDir()
	wantVariables(t, root, "")
	check(t, Install(root, first))
	wantFile(t, filepath.Join(root, bundles[0]), first)
	wantVariables(t, root, "NODE_EXTRA_CA_CERTS")

	check(t, write(filepath.Join(root, bundles[0]), public+first, 0o644)) // a package brings roots
	wantVariables(t, root, "NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE SSL_CERT_FILE")
}

func TestOddFilesDoNotBlockIt(t *testing.T) {
	for kind, lay := range map[string]func(string) error{
		"a pipe":          func(path string) error { return unix.Mkfifo(path, 0o644) },
		"a folder":        func(path string) error { return os.Mkdir(path, 0o755) },
		"a dangling link": func(path string) error { return os.Symlink("nowhere", path) },
		"a loop":          func(path string) error { return os.Symlink(path, path) },
	} {
		for _, name := range []string{bundles[0], anchor, sudoersFile} {
			t.Run(kind+" at "+name, func(t *testing.T) {
				root := t.TempDir()
				check(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
				check(t, lay(filepath.Join(root, name)))
				_ = Install(root, first)
				wantFile(t, Variables(root)["NODE_EXTRA_CA_CERTS"], first)
			})
		}
	}
}

func TestABundleThatCannotGrowIsCopied(t *testing.T) {
	root := t.TempDir()
	dir := filepath.Join(root, "etc")
	check(t, os.Mkdir(dir, 0o755))
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "size=4096"); err != nil {
		t.Skipf("a full disk needs root, to mount one: %v", err)
	}
	defer func() { check(t, unix.Unmount(dir, 0)) }()
	roots := strings.Repeat("r", 4090) + "\n"
	check(t, write(filepath.Join(root, bundles[0]), roots, 0o644))
	if Install(root, first) == nil {
		t.Error("a full disk gave no error")
	}
	wantFile(t, filepath.Join(root, bundles[0]), roots)
	wantFile(t, Variables(root)["CURL_CA_BUNDLE"], roots+first)
}
