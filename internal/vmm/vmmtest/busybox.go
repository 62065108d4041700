package vmmtest

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

// BusyboxLayer holds this machine's busybox with its commands in /bin, and any libraries that
// it needs, and nothing else: no /etc, no /tmp.
func BusyboxLayer(t testing.TB) testimage.Layer {
	t.Helper()
	busybox := testenv.Program(t, "busybox")
	commands, err := exec.Command(busybox, "--list").Output()
	must(t, err)
	layer := testimage.Layer{testimage.Dir("bin"), testimage.HostFile("bin/busybox", busybox)}
	for command := range strings.FieldsSeq(string(commands)) {
		if command != "busybox" {
			layer = append(layer, testimage.Symlink("bin/"+command, "busybox"))
		}
	}
	libraries, _ := exec.Command("ldd", busybox).Output() // which fails for a static one
	for _, library := range regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1) {
		layer = append(layer, testimage.HostFile(library[1:], library))
	}
	return layer
}

// Busybox returns the reference of an image of BusyboxLayer.
func Busybox(t testing.TB) string {
	t.Helper()
	return testimage.New(BusyboxLayer(t)).Layout(t)
}
