package main

import (
	"os/exec"
	"testing"
)

func TestDpkgOrdersVersionsAsGoDoes(t *testing.T) {
	if _, err := exec.LookPath("dpkg"); err != nil {
		t.Skip("dpkg is not installed")
	}
	rising := []string{
		"(devel)", "v0.0.0-20260101000000-ffffffffffff", "v0.0.0-20260102000000-000000000000+dirty",
		"v1.0.0-rc.1", "v1.0.0", "v1.0.1-0.20260301000000-0123456789ab", "v1.0.1", "v1.10.0",
	}
	for i, module := range rising[1:] {
		older, newer := debianVersion(rising[i]), debianVersion(module)
		if output, err := exec.Command("dpkg", "--compare-versions", older, "lt", newer).CombinedOutput(); err != nil || len(output) > 0 || !versionPattern.MatchString(newer) {
			t.Errorf("%s is not before %s: %v %s", older, newer, err, output)
		}
	}
}
