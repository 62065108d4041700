package trust

import (
	"errors"
	"path/filepath"
)

// Installed returns the CA of the system at root, or "" if it has none.
func Installed(root string) string {
	certificate, _ := read(filepath.Join(root, caFile))
	return certificate
}

// InstallInContainer is Install for the files of a container, to which the calling thread is
// confined. It returns the variables that the container needs beside env.
func InstallInContainer(certificate string, env []string) (map[string]string, error) {
	bundle, err := addToBundles("/", certificate)
	variables := map[string]string{"NODE_EXTRA_CA_CERTS": "/" + anchor}
	if bundle.written && len(bundle.roots) > len(certificate) {
		variables["SSL_CERT_FILE"], variables["REQUESTS_CA_BUNDLE"] = bundle.path, bundle.path
	}
	return variables, errors.Join(err, new(Java).Update("/", certificate, env))
}

// Roots returns those of the system at root, in PEM.
func Roots(root string) string {
	roots, _ := read(findBundles(root)[0])
	return roots
}
