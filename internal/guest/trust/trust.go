// Package trust makes the programs of a guest trust one more certificate authority.
//
// Most programs read the system's bundle, so the CA is added to that, and to the
// folder from which the distribution's tools rebuild it. Programs that bring their
// own roots are pointed at the bundle by variables. Browsers and Java heed neither, and
// get the CA in their own places.
package trust

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"golang.org/x/sys/unix"
)

const (
	// These two are in memory, and so can be written when the disk is full. The
	// second is a link to the system's bundle, or a copy if that cannot be changed.
	caFile     = "run/kiln-ca/ca.crt"
	bundleFile = protocol.BundleFile

	// anchor is where Debian and Alpine look for local authorities. It is written on
	// every system, and tells a later Install what to take out.
	anchor = "usr/local/share/ca-certificates/kiln.crt"

	sudoersFile = "etc/sudoers.d/kiln-ca"
	sudoers     = `Defaults env_keep += "NODE_EXTRA_CA_CERTS SSL_CERT_FILE REQUESTS_CA_BUNDLE"` + "\n"

	maxBundleSize = 4 << 20
)

// otherAnchors are the folders of Fedora, SUSE and Arch.
var otherAnchors = []string{"etc/pki/ca-trust/source/anchors", "etc/pki/trust/anchors", "etc/ca-certificates/trust-source/anchors"}

// bundles are where systems keep their roots. The first is made if there is none.
var bundles = []string{
	"etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt", "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"etc/ssl/ca-bundle.pem", "etc/ssl/cert.pem",
}

// Install puts a PEM certificate among the roots of the system at root, in place of
// the one that it put there before. It does all that it can, whatever fails.
func Install(root, certificate string) error {
	in := func(name string) string { return filepath.Join(root, name) }
	var errs []error
	if _, err := os.Lstat(in(chromiumPolicy)); err != nil { // the first time since the boot
		errs = append(errs, pointBrowsers(root))
	}
	first, err := addToBundles(root, certificate)
	errs = append(errs, err, write(in(sudoersFile), sudoers, 0o440), write(in(caFile), certificate, 0o644),
		writeChromiumPolicy(root, certificate), os.RemoveAll(in(bundleFile)))
	if first.written {
		errs = append(errs, os.Symlink(first.path, in(bundleFile)))
	} else if first.path != "" {
		errs = append(errs, write(in(bundleFile), first.roots, 0o644))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("install the CA: %w", err)
	}
	return nil
}

// A bundle is a file of roots, and what it should hold.
type bundle struct {
	path, roots string
	written     bool
}

// addToBundles returns the bundle that variables are to lead to.
func addToBundles(root, certificate string) (first bundle, err error) {
	in := func(name string) string { return filepath.Join(root, name) }
	previous, _ := read(in(anchor))
	var errs []error
	for _, path := range findBundles(root) {
		text, err := read(path)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			errs = append(errs, err)
			continue
		}
		if text = strings.ReplaceAll(strings.ReplaceAll(text, previous, ""), certificate, ""); text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		err = write(path, text+certificate, 0o644)
		if errs = append(errs, err); first.path == "" {
			first = bundle{path, text + certificate, err == nil}
		}
	}
	// Until the bundles are rid of the previous certificate, the anchor must name it.
	if errors.Join(errs...) == nil {
		errs = append(errs, write(in(anchor), certificate, 0o644))
	}
	for _, dir := range otherAnchors {
		if _, err := os.Stat(in(dir)); err == nil {
			errs = append(errs, write(in(dir+"/kiln.crt"), certificate, 0o644))
		}
	}
	return first, errors.Join(errs...)
}

// findBundles returns the files that the bundles' names lead to.
func findBundles(root string) (paths []string) {
	for _, name := range bundles {
		if path, err := filepath.EvalSymlinks(filepath.Join(root, name)); err == nil && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	if paths == nil {
		return []string{filepath.Join(root, bundles[0])}
	}
	return paths
}

// Variables returns what a command that starts now needs in order to trust the CA.
func Variables(root string) map[string]string {
	caPath, bundlePath := filepath.Join(root, caFile), filepath.Join(root, bundleFile)
	ca, err := os.Stat(caPath)
	if err != nil {
		return nil
	}
	variables := map[string]string{"NODE_EXTRA_CA_CERTS": caPath}
	// The others replace a program's own roots, so they are set only once the system
	// has more than the CA to offer.
	if bundle, err := os.Stat(bundlePath); err != nil || bundle.Size() <= ca.Size() {
		return variables
	}
	variables["SSL_CERT_FILE"], variables["REQUESTS_CA_BUNDLE"] = bundlePath, bundlePath
	if link, err := os.Lstat(bundlePath); err == nil && link.Mode().IsRegular() {
		variables["CURL_CA_BUNDLE"], variables["GIT_SSL_CAINFO"] = bundlePath, bundlePath
	}
	return variables
}

// read refuses what could block or exhaust the agent.
func read(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() || info.Size() > maxBundleSize {
		return "", fmt.Errorf("%s is not a file of up to %d bytes", path, maxBundleSize)
	}
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, maxBundleSize))
	return string(content), err
}

// write changes only the bytes from the first that differs. That needs no free
// block unless the file grows, and a failure leaves the file as it was.
func write(path, text string, mode os.FileMode) error {
	old, err := read(path)
	if err == nil && old == text {
		return nil
	}
	fresh := errors.Is(err, os.ErrNotExist)
	if fresh {
		_ = os.Remove(path) // a dangling link
		err = os.MkdirAll(filepath.Dir(path), 0o755)
	}
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|unix.O_NONBLOCK, mode)
	if err != nil {
		return err
	}
	defer f.Close()
	same := 0
	for same < min(len(old), len(text)) && old[same] == text[same] {
		same++
	}
	replace := func(with string) error {
		if _, err := f.WriteAt([]byte(with[same:]), int64(same)); err != nil {
			return err
		}
		return f.Truncate(int64(len(with)))
	}
	if err = replace(text); err != nil && fresh {
		_ = os.Remove(path)
	} else if err != nil {
		_ = replace(old)
	}
	return err
}
