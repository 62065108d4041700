package debian

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"strings"

	"github.com/kilnvm/kiln/internal/debian/download"
)

// SecurityMirrorURL returns the URL of the mirror of security updates.
func SecurityMirrorURL() string {
	return strings.TrimRight(cmp.Or(strings.TrimSpace(os.Getenv("KILN_DEBIAN_SECURITY_MIRROR")), MirrorURL()+"-security"), "/")
}

// MirrorState returns a short name that changes whenever Suite or its security
// updates do. It is a key for caches, and vouches for nothing.
func MirrorState(ctx context.Context, scratch string) (string, error) {
	sum := sha256.New()
	for _, dist := range []string{MirrorURL() + "/dists/" + Suite, SecurityMirrorURL() + "/dists/" + Suite + "-security"} {
		signed, err := download.Bytes(ctx, scratch, download.Request{URL: dist + "/InRelease", MaxSize: 16 << 20})
		if err != nil {
			return "", fmt.Errorf("%w; KILN_DEBIAN_MIRROR and KILN_DEBIAN_SECURITY_MIRROR select other mirrors", err)
		}
		// A release is signed anew more often than its indexes change.
		for line := range strings.Lines(string(signed)) {
			if strings.HasSuffix(line, "/binary-amd64/Packages\n") {
				sum.Write([]byte(line))
			}
		}
	}
	return fmt.Sprintf("%x", sum.Sum(nil)[:8]), nil
}

// ProxyEnvironment returns this process's proxy settings as apt reads them, which
// is from the lower-case names alone.
func ProxyEnvironment() (env []string) {
	for _, name := range []string{"http_proxy", "https_proxy", "no_proxy"} {
		if value := cmp.Or(os.Getenv(name), os.Getenv(strings.ToUpper(name))); value != "" {
			env = append(env, name+"="+value)
		}
	}
	return env
}
