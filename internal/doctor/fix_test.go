package doctor

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/kilnvm/kiln/internal/hostinfo"
)

func script(t *testing.T, dir, name, body string) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+body+"\n"), 0o755); err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("error = %v, want %q", err, text)
	}
}

// fakeApt puts an apt-get in bin whose update fails and whose install works.
// Every package but the absent ones is there already. It returns what has been
// installed so far.
func fakeApt(t *testing.T, bin string, absent ...string) func() string {
	log := filepath.Join(t.TempDir(), "log")
	script(t, bin, "apt-get", `[ "$3" = install ] || exit 100; shift 5; echo "$@" >>'`+log+`'`)
	installed := func() string {
		data, _ := os.ReadFile(log)
		return strings.TrimSpace(string(data))
	}
	original := maps.Clone(provides)
	t.Cleanup(func() { provides = original })
	for name := range provides {
		provides[name] = func() bool { return true }
	}
	for _, name := range absent {
		provides[name] = func() bool { return strings.Contains(installed(), name) }
	}
	return installed
}

func TestFixInstallsOnlyWhatIsMissingAndNeeded(t *testing.T) {
	for want, wanted := range map[string][]Need{
		"qemu-system-x86":            nil,
		"":                           {NeedBase},
		"flex":                       {NeedKernel},
		"musl qemu-system-x86 umoci": {NeedTestAll, NeedTest},
	} {
		t.Run(want, func(t *testing.T) {
			installed := fakeApt(t, standOn(t, cloudVM), qemuPackage, "flex", "musl", "umoci")
			for range 2 {
				if err := Fix(t.Context(), Options{}, wanted...); err != nil || installed() != want {
					t.Errorf("installed %q, %v", installed(), err)
				}
			}
		})
	}
	wantError(t, Fix(t.Context(), Options{}, "tests"), "choose from [base firecracker")
}

func TestFixWithoutRoot(t *testing.T) {
	const line = "apt-get install -y --no-install-recommends e2fsprogs qemu-system-x86"
	for name, c := range map[string]struct{ sudo, want string }{
		"no sudo":        {"", line},
		"wants password": {`[ "$1" = -n ] || echo >"${0%/*}/prompted"; exit 1`, line},
		"passwordless":   {`shift; [ "$1" = true ] || exec "$@"`, ""},
	} {
		t.Run(name, func(t *testing.T) {
			bin := standOn(t, laptop)
			installed := fakeApt(t, bin, qemuPackage, "e2fsprogs")
			if c.sudo != "" {
				script(t, bin, "sudo", c.sudo)
			}
			wantError(t, Fix(t.Context(), Options{}), c.want)
			if _, err := os.Stat(filepath.Join(bin, "prompted")); err == nil || (installed() != "") != (c.want == "") {
				t.Errorf("installed %q; prompted: %v", installed(), err == nil)
			}
		})
	}
}

func TestFixShowsWhyAptFailed(t *testing.T) {
	bin := standOn(t, cloudVM)
	fakeApt(t, bin, qemuPackage)
	script(t, bin, "apt-get", "echo E: no space left; exit 100")
	err := Fix(t.Context(), Options{})
	wantError(t, err, "E: no space left")
	wantError(t, err, "--no-install-recommends qemu-system-x86")
}

// releaseArchive is laid out as an official one, with scripts for programs.
func releaseArchive(t *testing.T, banners map[string]string) []byte {
	var out bytes.Buffer
	packed := gzip.NewWriter(&out)
	files := tar.NewWriter(packed)
	for program, banner := range banners {
		for _, f := range [][2]string{{".debug", "symbols"}, {"", "#!/bin/sh\necho " + banner}} {
			err := files.WriteHeader(&tar.Header{Name: "release" + releaseSuffix + "/" + program + releaseSuffix + f[0], Size: int64(len(f[1]))})
			if _, werr := files.Write([]byte(f[1])); errors.Join(err, werr) != nil {
				t.Fatal(err, werr)
			}
		}
	}
	if err := errors.Join(files.Close(), packed.Close()); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func serveRelease(t *testing.T, archive []byte, checksums string) (requests *atomic.Int32) {
	requests = new(atomic.Int32)
	asset := "/" + hostinfo.FirecrackerVersion + "/firecracker" + releaseSuffix + ".tgz"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		switch {
		case r.URL.Path == asset:
			_, _ = w.Write(archive)
		case r.URL.Path == asset+".sha256.txt" && checksums != "":
			fmt.Fprint(w, checksums)
		default:
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	t.Setenv("KILN_FIRECRACKER_RELEASE_URL", server.URL)
	return requests
}

func TestFirecrackerDownload(t *testing.T) {
	const version = hostinfo.FirecrackerVersion
	good := releaseArchive(t, map[string]string{"firecracker": "Firecracker " + version, "jailer": "Jailer " + version})
	old := releaseArchive(t, map[string]string{"firecracker": "Firecracker v1.0.0", "jailer": "Jailer v1.0.0"})
	lone := releaseArchive(t, map[string]string{"firecracker": "Firecracker " + version})
	sum := func(b []byte) string { return fmt.Sprintf("%x", sha256.Sum256(b)) }
	for name, c := range map[string]struct {
		archive              []byte
		checksums, pin, want string
	}{
		"checksum file":       {good, sum(good) + "  firecracker.tgz\r\n", "", ""},
		"pinned digest":       {good, "", sum(good), ""},
		"the pin outranks it": {good, sum(good), sum(old), "wrong checksum"},
		"no checksum file":    {good, "", "", "no such file"},
		"blank checksum file": {good, "\n", "", "no SHA-256"},
		"malformed pin":       {good, sum(good), "abc", "KILN_FIRECRACKER_SHA256 holds no"},
		"another version":     {old, sum(old), "", "holds Firecracker v1.0.0"},
		"no jailer":           {lone, sum(lone), "", "lacks firecracker or jailer"},
	} {
		t.Run(name, func(t *testing.T) {
			standOn(t, laptop)
			requests := serveRelease(t, c.archive, c.checksums)
			t.Setenv("KILN_FIRECRACKER_SHA256", c.pin)
			o, cached := Options{}, t.TempDir()
			t.Setenv("KILN_CACHE_DIR", cached)
			wantError(t, Fix(t.Context(), o, NeedFirecracker), c.want)
			if c.want != "" {
				if left, _ := filepath.Glob(filepath.Join(cached, "*", "*", "*")); len(left) > 0 {
					t.Errorf("left behind: %v", left)
				}
				return
			}
			before := requests.Load()
			_, err := hostinfo.FindFirecracker("")
			if err := errors.Join(err, Fix(t.Context(), o, NeedFirecracker)); err != nil || requests.Load() != before {
				t.Errorf("cached: %v, with %d requests", err, requests.Load()-before)
			}
		})
	}
}

func TestUnreachableFirecrackerFallsBackAloud(t *testing.T) {
	installed := fakeApt(t, standOn(t, bareMetal), qemuPackage)
	requests := serveRelease(t, nil, "")
	var said strings.Builder
	err := Fix(t.Context(), Options{Progress: func(line string) { said.WriteString(line) }})
	if err != nil || requests.Load() == 0 || installed() != qemuPackage || !strings.Contains(said.String(), "no security boundary") {
		t.Errorf("%v; %d requests; installed %q; said %q", err, requests.Load(), installed(), said.String())
	}
}
