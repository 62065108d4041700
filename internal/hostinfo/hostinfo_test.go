package hostinfo

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("error = %v, want %q", err, text)
	}
}

func TestCPUFlags(t *testing.T) {
	for cpuinfo, want := range map[string]string{
		"flags\t: fpu vmx\nvmx flags\t: ept\n": "",
		"flags\t: fpu svm hypervisor\n":        "",
		"flags\t: fpu svm_lock hypervisor\n":   "without nested virtualization",
		"flags\t: fpu\n":                       "firmware",
		"":                                     "cannot be read",
	} {
		wantError(t, parseCPU(strings.NewReader(cpuinfo)).virtualizes(), want)
	}
}

func TestProbeIsNotFooledByAFile(t *testing.T) {
	device := filepath.Join(t.TempDir(), "kvm")
	wantError(t, probeKVM(device), "is missing")
	if err := os.WriteFile(device, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	wantError(t, probeKVM(device), "not a KVM device")
}

func TestPlatformNames(t *testing.T) {
	const cpuinfo = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\nmodel name\t: Xeon\n\nmodel\t\t: 1\n"
	if got := parseCPU(strings.NewReader(cpuinfo)).model(); got != "GenuineIntel/6/143" {
		t.Errorf("model = %q", got)
	}
	for release, want := range map[string]string{"6.12.57+deb13-amd64": "6.12", "6.1.0-40-amd64": "6.1", "7.0-rc1": "7.0"} {
		if got := Series(release); got != want {
			t.Errorf("Series(%q) = %q", release, got)
		}
	}
}

// script writes a program that prints banner.
func script(t *testing.T, dir, name, banner string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(path, []byte("#!/bin/sh\necho '"+banner+"'\n"), 0o755)); err != nil {
		t.Fatal(err)
	}
	return path
}

func release(t *testing.T, dir, suffix string) Firecracker {
	return Firecracker{
		Path:    script(t, dir, "firecracker"+suffix, "Firecracker v1.16.1"),
		Jailer:  script(t, dir, "jailer"+suffix, "Jailer v1.16.1"),
		Version: "v1.16.1",
	}
}

func TestFirecrackerSearchOrder(t *testing.T) {
	onPath, cached := t.TempDir(), t.TempDir()
	t.Setenv("PATH", onPath)
	t.Setenv("KILN_CACHE_DIR", cached)
	t.Setenv("KILN_FIRECRACKER", "")
	if _, err := FindFirecracker(""); !errors.Is(err, ErrNoFirecracker) {
		t.Errorf("error = %v", err)
	}
	finds := func(path string, want Firecracker) {
		t.Helper()
		if got, err := FindFirecracker(path); err != nil || got != want {
			t.Errorf("got %+v, %v; want %+v", got, err, want)
		}
	}
	finds("", release(t, onPath, ""))
	finds("", release(t, filepath.Join(cached, "firecracker", FirecrackerVersion), ""))
	named := release(t, t.TempDir(), "-v1.16.1-x86_64")
	t.Setenv("KILN_FIRECRACKER", named.Path)
	finds("", named)

	link := filepath.Join(t.TempDir(), "fc")
	if err := os.Symlink(named.Path, link); err != nil {
		t.Fatal(err)
	}
	finds(link, Firecracker{Path: link, Jailer: named.Jailer, Version: named.Version})

	// One that the user named is never replaced by another.
	_, err := FindFirecracker(link + "-typo")
	wantError(t, err, "fc-typo")
}

func TestUnfitFirecracker(t *testing.T) {
	dir := t.TempDir()
	_, err := FindFirecracker(script(t, dir, "firecracker", "hello"))
	wantError(t, err, "is not Firecracker")
	path := script(t, dir, "firecracker", "Firecracker v1.16.1")
	_, err = FindFirecracker(path)
	wantError(t, err, "no jailer beside")
	script(t, dir, "jailer", "Jailer v1.15.0")
	_, err = FindFirecracker(path)
	wantError(t, err, "one release")
}

func TestFindQEMU(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	_, _, err := FindQEMU()
	wantError(t, err, "apt-get install qemu-system-x86")
	want := script(t, dir, "qemu-system-x86_64", "QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)")
	if path, version, err := FindQEMU(); err != nil || path != want || version != "10.0.2" {
		t.Errorf("got %q, %q, %v", path, version, err)
	}
}
