package trust

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	keystore "github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"
)

const (
	javaPassword = "changeit" // every runtime's
	javaAlias    = "kiln"
)

// javaParents are where runtimes are installed or unpacked.
var javaParents = []string{"usr/lib/jvm", "opt", "opt/java"}

// Java keeps a CA in the trust stores of Java's runtimes. A variable would do that too, but
// every Java program would then print it. The zero value is ready for use, by one goroutine.
type Java struct {
	certificate string
	seen        map[string]time.Time // when each store was last changed
}

// Update finds the runtimes of the system at root, with those that a command's variables lead
// to, and gives them a certificate in place of the one that it gave them before.
func (j *Java) Update(root, certificate string, env []string) error {
	if j.seen == nil || j.certificate != certificate {
		j.certificate, j.seen = certificate, map[string]time.Time{}
	}
	var errs []error
	for _, home := range javaHomes(root, env) {
		for _, path := range []string{home + "/lib/security/cacerts", home + "/jre/lib/security/cacerts"} {
			if info, err := os.Stat(path); err != nil || info.ModTime().Equal(j.seen[path]) {
				continue
			}
			if err := addToKeyStore(path, der(certificate)); err != nil {
				errs = append(errs, fmt.Errorf("add the CA to %s: %w", path, err))
			}
			if info, err := os.Stat(path); err == nil {
				j.seen[path] = info.ModTime()
			}
		}
	}
	return errors.Join(errs...)
}

func javaHomes(root string, env []string) (homes []string) {
	for _, parent := range javaParents {
		entries, _ := os.ReadDir(filepath.Join(root, parent))
		for _, entry := range entries[:min(len(entries), 64)] {
			homes = append(homes, filepath.Join(root, parent, entry.Name()))
		}
	}
	for _, variable := range env {
		switch name, value, _ := strings.Cut(variable, "="); name {
		case "JAVA_HOME":
			homes = append(homes, filepath.Join(root, value))
		case "PATH":
			for dir := range strings.SplitSeq(value, ":") {
				if home := filepath.Dir(dir); filepath.IsAbs(dir) && home != "/" && home != "/usr" && home != "/usr/local" {
					homes = append(homes, filepath.Join(root, home))
				}
			}
		}
	}
	return homes
}

// addToKeyStore always writes JKS, which every runtime reads and in which entries keep their names.
func addToKeyStore(path string, certificate []byte) error {
	content, err := read(path)
	if err != nil {
		return err
	}
	store := keystore.New(keystore.WithOrderedAliases())
	add := func(alias string, certificate []byte) error {
		return store.SetTrustedCertificateEntry(alias, keystore.TrustedCertificateEntry{
			CreationTime: time.Now(), Certificate: keystore.Certificate{Type: "X.509", Content: certificate},
		})
	}
	if strings.HasPrefix(content, "\xfe\xed\xfe\xed") {
		err = store.Load(strings.NewReader(content), []byte(javaPassword))
	} else {
		err = readPKCS12([]byte(content), add)
	}
	if entry, _ := store.GetTrustedCertificateEntry(javaAlias); err != nil || bytes.Equal(entry.Certificate.Content, certificate) {
		return err
	}
	var out strings.Builder
	if err := errors.Join(add(javaAlias, certificate), store.Store(&out, []byte(javaPassword))); err != nil {
		return err
	}
	return write(path, out.String(), 0o644)
}

func readPKCS12(content []byte, add func(alias string, certificate []byte) error) error {
	roots, err := pkcs12.DecodeTrustStore(content, "")
	if err != nil {
		roots, err = pkcs12.DecodeTrustStore(content, javaPassword)
	}
	for i, root := range roots {
		err = errors.Join(err, add(fmt.Sprintf("%s [%d]", root.Subject.CommonName, i), root.Raw))
	}
	return err
}
