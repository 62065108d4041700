package dockerfile_test

import (
	"bytes"
	"compress/gzip"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/rootfs"
	img "github.com/kilnvm/kiln/test/testimage"
)

func TestWhatAMachineSendsIsHostile(t *testing.T) {
	large := img.Layer{img.File("a", strings.Repeat("a", 2<<20))}.Tar(t)
	for phrase, answer := range map[string][]byte{
		"escapes":          img.Layer{img.File("../a", "")}.Tar(t),
		"missing":          img.Layer{img.Hardlink("a", "/etc/passwd")}.Tar(t),
		"loop":             img.Layer{img.Symlink("a", "a"), img.File("a/b", "")}.Tar(t),
		"not a sound tar":  bytes.Repeat([]byte("noise"), 200),
		"truncated":        img.Layer{img.File("a", strings.Repeat("a", 1000))}.Tar(t)[:1000],
		"larger than the ": large,
	} {
		b := newBench(t)
		b.Limits, b.machine.answer = rootfs.Limits{Size: 1 << 20}, answer
		_, err := b.try("FROM scratch\nRUN true\n")
		wantError(t, err, "Dockerfile:2: ", phrase)
		equal(t, "the entries kept", len(b.entries("one")), 0)
	}
}

func TestLinksLeadOnlyWithinTheirOwnTree(t *testing.T) {
	outside := t.TempDir()
	check(t, os.WriteFile(outside+"/secret", []byte("of the host"), 0o644))
	b := newBench(t)
	b.context = img.Layer{
		img.Symlink("absolute", outside), img.Symlink("relative", "../../../../../.."+outside), img.Symlink("up", "../.."), img.File("a", "a"),
		img.File("in.tar", string(img.Layer{img.Symlink("out", outside), img.File("out/written", "")}.Tar(t))),
	}
	for _, source := range []string{"absolute/secret", "relative/secret", outside + "/secret", "../../.." + outside + "/secret"} {
		_, err := b.try("FROM scratch\nCOPY " + source + " /\n")
		wantError(t, err, "in the context")
	}
	r := b.build("FROM scratch\nCOPY . /\nCOPY up/a /relative/copied\nADD in.tar /\nWORKDIR /absolute/made\n")
	for _, name := range []string{"copied", "written", "made"} {
		if _, err := os.Lstat(outside + "/" + name); err == nil || !strings.Contains(r.files, outside+"/"+name+" ") {
			t.Errorf("%s is on the host, or is not in the image:\n%s", name, r.files)
		}
	}
}

func TestCopiesThatCannotBeMade(t *testing.T) {
	var bomb bytes.Buffer
	z := gzip.NewWriter(&bomb)
	_, err := z.Write(img.Layer{img.File("zeros", strings.Repeat("\x00", 2<<20))}.Tar(t))
	check(t, err)
	check(t, z.Close())
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/absent" {
			w.WriteHeader(http.StatusNotFound)
		}
		for r.URL.Path == "/endless" && r.Context().Err() == nil {
			_, _ = w.Write(make([]byte, 64<<10))
		}
	}))
	defer web.Close()
	for instructions, phrase := range map[string]string{
		"COPY a b /one":                       "write /one/",
		"COPY a /one\nCOPY b /one/b":          `"/one" is not a folder`,
		"COPY a /one\nWORKDIR /one":           `"/one" is not a folder`,
		"COPY a /sub\nCOPY dir /":             `"/sub" is not a folder`,
		"WORKDIR /a\nCOPY . /":                `cannot replace the folder "/a"`,
		"COPY a /.wh.b":                       ".wh.",
		"COPY --chown=app a /":                `/etc/passwd has no "app"`,
		"COPY --chown=1:staff a /":            `/etc/group has no "staff"`,
		"COPY . /\nCOPY a /loop/a":            "loop",
		"FROM scratch\nCOPY --from=0 a /":     `no "a"`,
		"ADD bomb /":                          "limit",
		"ADD escape /":                        "escapes",
		"ADD whiteout /":                      ".wh.",
		"ADD " + web.URL + "/endless /":       "limit",
		"ADD " + web.URL + "/absent?t=1234 /": "404",
		"ADD --checksum=sha256:" + strings.Repeat("0", 64) + " " + web.URL + " /": "has the checksum sha256:e3b0",
	} {
		b := newBench(t)
		b.Limits = rootfs.Limits{Size: 1 << 20}
		b.context = img.Layer{
			img.File("a", ""), img.File("b", ""), img.Dir("dir/sub"), img.Symlink("loop", "loop"), img.File("bomb", bomb.String()),
			img.File("escape", string(img.Layer{img.File("../a", "")}.Tar(t))), img.File("whiteout", string(img.Layer{img.Whiteout("a")}.Tar(t))),
		}
		_, err := b.try("FROM scratch\n" + instructions)
		wantError(t, err, "Dockerfile:", phrase)
	}
}

func TestAnArchiveLeavesAloneTheFoldersThatItOnlyImplies(t *testing.T) {
	b := newBench(t)
	b.context = img.Layer{
		img.File("base", string(img.Layer{img.Dir("tmp").Mode(0o1777), img.Dir("home").Owner(5, 5)}.Tar(t))),
		img.File("more", string(img.Layer{img.Dir("./").Mode(0o700), img.File("tmp/a", "a"), img.Dir("home").Owner(6, 6)}.Tar(t))),
	}
	equal(t, "the files", b.build("FROM scratch\nADD base /\nADD more /\nADD more /tmp\n").files,
		"/home 755 6:6\n/tmp 1777 0:0\n/tmp/a 644 0:0 a\n/tmp/home 755 6:6\n/tmp/tmp 755 0:0\n/tmp/tmp/a 644 0:0 a\n")
}

// More stages than are kept unpacked, and more layers than a machine stacks.
func TestALargeBuild(t *testing.T) {
	text, last := "", "FROM scratch\n"
	for _, name := range strings.Fields("a b c d e f") {
		text += "FROM scratch AS " + name + "\nRUN " + name + "\n"
		last += "COPY --from=" + name + " ran /" + name + "\n"
	}
	b := newBench(t)
	r := b.build(text + last + strings.Repeat("RUN again\n", 210))
	equal(t, "the files", r.files, "/a 644 0:0 a\n/b 644 0:0 b\n/c 644 0:0 c\n/d 644 0:0 d\n/e 644 0:0 e\n/f 644 0:0 f\n/ran 644 0:0 again\n")
	equal(t, "the boots", b.machine.boots, 6+2)
}
