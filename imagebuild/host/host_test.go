package host

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, content string) string {
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestMistakesShowBeforeAnyWork(t *testing.T) {
	dir := t.TempDir()
	key := filepath.Join(dir, "key.pem")
	_, err := EnsureSigningKey(key)
	must(t, err)
	text := write(t, filepath.Join(dir, "text"), "hostnme = 'a'\r\n")
	for want, change := range map[string]func(*Options){
		"not a version":          func(o *Options) { o.Version = "1.0/../x" },
		`no output "iso"`:        func(o *Options) { o.Only = []Output{"iso"} },
		"not the name of":        func(o *Options) { o.Packages = []string{"vim,--evil"} },
		"unpack one of your own": func(o *Options) { o.Packages = []string{"agent.deb"} },
		"one line":               func(o *Options) { o.Cmdline = "a\nboot" },
		"not a folder":           func(o *Options) { o.Files = text },
		"no such file":           func(o *Options) { o.SigningKey = key + "x" },
		"Ed25519 private key":    func(o *Options) { o.SigningKey = text },
		"Ed25519 public key":     func(o *Options) { o.TrustedKeys = []string{key} },
		"go together":            func(o *Options) { o.SecureBootKey = key },
		"hostnme":                func(o *Options) { o.Config = text },
	} {
		o := Options{Dir: filepath.Join(dir, "out"), CacheDir: filepath.Join(dir, "cache"), Version: "1", SigningKey: key}
		change(&o)
		if _, err := Build(t.Context(), o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want %q", err, want)
		}
	}
	if left, _ := os.ReadDir(dir); len(left) != 2 {
		t.Errorf("the folder now holds %v", left)
	}
}

func TestASigningKeyIsNeverReplaced(t *testing.T) {
	path := write(t, filepath.Join(t.TempDir(), "key.pem"), "mine")
	made, err := EnsureSigningKey(path)
	if kept, _ := os.ReadFile(path); made || err != nil || string(kept) != "mine" {
		t.Fatalf("made = %v, %v; the file holds %q", made, err, kept)
	}
}

func TestAPartnersFilesStayInTheirImage(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	dir := t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	cached := write(t, in("cache/passwd"), "cached")
	write(t, in("root/usr/lib/keep"), "")
	must(t, os.Link(cached, in("root/usr/lib/passwd")))
	must(t, os.Symlink("usr/lib", in("root/lib")))
	must(t, os.Symlink(in("cache"), in("root/outside")))
	root, err := os.OpenRoot(in("root"))
	must(t, err)
	defer root.Close()

	write(t, in("good/lib/passwd"), "partner's")
	write(t, in("good/opt/new/file"), "")
	must(t, os.Symlink("/absent", in("good/opt/link")))
	must(t, tree{root}.overlay(".", os.DirFS(in("good")), fs.FileMode.Perm))
	content, _ := root.ReadFile("usr/lib/passwd")
	target, _ := root.Readlink("opt/link")
	folder, err := root.Stat("opt/new")
	if must(t, err); string(content) != "partner's" || target != "/absent" || folder.Mode().Perm() != 0o755 {
		t.Errorf("the root has %q, a link to %q and a folder of mode %v", content, target, folder.Mode())
	}

	write(t, in("bad/outside/passwd"), "escaped")
	if err := (tree{root}).overlay(".", os.DirFS(in("bad")), fs.FileMode.Perm); err == nil {
		t.Error("a link out of the root was followed")
	}
	if content, _ := os.ReadFile(cached); string(content) != "cached" {
		t.Errorf("the cache now holds %q", content)
	}
}
