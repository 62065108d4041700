package trust

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Browsers ignore the system's bundle, and take more roots from their policies.
const (
	// chromiumPolicy is in memory. The folders of chromiumFamily have links to it.
	chromiumPolicy = "run/kiln-ca/chromium.json"
	firefoxPolicy  = "etc/firefox/policies/policies.json"
)

var chromiumFamily = []string{"etc/chromium", "etc/opt/chrome", "etc/opt/chrome_for_testing", "etc/opt/edge"}

// der returns a PEM certificate's bytes.
func der(certificate string) []byte {
	if block, _ := pem.Decode([]byte(certificate)); block != nil {
		return block.Bytes
	}
	return nil
}

func writeChromiumPolicy(root, certificate string) error {
	return write(filepath.Join(root, chromiumPolicy), fmt.Sprintf(`{"CACertificates":[%q]}`, base64.StdEncoding.EncodeToString(der(certificate))), 0o644)
}

// pointBrowsers has browsers look at files that each Install writes, so it is needed only once.
func pointBrowsers(root string) error {
	errs := []error{pointFirefox(root)}
	for _, browser := range chromiumFamily {
		dir := filepath.Join(root, browser, "policies/managed")
		err := os.MkdirAll(dir, 0o755)
		if err == nil {
			err = os.Symlink(filepath.Join(root, chromiumPolicy), filepath.Join(dir, "kiln-ca.json"))
		}
		if !errors.Is(err, os.ErrExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// pointFirefox keeps the policies that the image has, since Firefox reads only one file.
func pointFirefox(root string) error {
	path, ca := filepath.Join(root, firefoxPolicy), filepath.Join(root, caFile)
	text, err := read(path)
	file := map[string]any{}
	switch {
	case strings.Contains(text, ca):
		return nil
	case err == nil:
		err = json.Unmarshal(bytes.TrimPrefix([]byte(text), []byte("\ufeff")), &file)
	case errors.Is(err, os.ErrNotExist):
		err = nil
	}
	if err != nil || file == nil {
		return fmt.Errorf("%s is no JSON object: %w", path, err)
	}
	certificates := object(object(file, "policies"), "Certificates")
	others, _ := certificates["Install"].([]any)
	certificates["Install"] = append(others, ca)
	encoded, err := json.Marshal(file)
	if err != nil {
		return err
	}
	return write(path, string(encoded), 0o644)
}

// object returns a field of parent, and makes it an object if it is none.
func object(parent map[string]any, name string) map[string]any {
	child, ok := parent[name].(map[string]any)
	if !ok {
		child = map[string]any{}
		parent[name] = child
	}
	return child
}
