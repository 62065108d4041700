package endpoint

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/durable"
)

// A Login is what `kiln login` has saved.
type Login struct {
	Endpoint
	ExpiresAt time.Time `json:"expires_at"`
}

// loginFile has the format's version in its name. It is empty for a user with no home.
func loginFile(getenv func(string) string) string {
	dir := getenv("XDG_CONFIG_HOME")
	if dir == "" && getenv("HOME") == "" {
		return ""
	}
	return filepath.Join(cmp.Or(dir, filepath.Join(getenv("HOME"), ".config")), "kiln", "login-1.json")
}

// ReadLogin returns nil if there is none that this user can read.
func ReadLogin(getenv func(string) string) (*Login, error) {
	content, err := os.ReadFile(loginFile(getenv))
	if err != nil {
		return nil, nil
	}
	login := &Login{}
	if err := json.Unmarshal(content, login); err != nil {
		return nil, fmt.Errorf("%s is damaged; run `kiln login`, or `kiln logout`", loginFile(getenv))
	}
	return login, nil
}

// SaveLogin replaces the last, in a file that only the user can read.
func SaveLogin(getenv func(string) string, login Login) (err error) {
	file := loginFile(getenv)
	if file == "" {
		return errors.New("HOME is not set")
	}
	if login.CAFile != "" {
		login.CAFile, err = filepath.Abs(login.CAFile)
	}
	content, _ := json.Marshal(login)
	return cmp.Or(err, os.MkdirAll(filepath.Dir(file), 0o700), durable.WriteFile(file, content, 0o600))
}

// ForgetLogin removes it, if there is one.
func ForgetLogin(getenv func(string) string) error {
	if err := os.Remove(loginFile(getenv)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// ForLogin returns the node to sign in to, with no key: that at url, or else at KILN_URL, or else
// that of the last login.
func ForLogin(getenv func(string) string, url string) (Endpoint, error) {
	target := fromEnvironment(getenv)
	target.URL = cmp.Or(strings.TrimRight(url, "/"), target.URL)
	if last, _ := ReadLogin(getenv); last.isFor(target) {
		target = last.under(target)
	}
	if target.Key = ""; target.URL == "" {
		return target, errors.New("give the node's URL, as in `kiln login https://kiln.example.com`")
	}
	return target, nil
}

// isFor holds a login to its own node.
func (l *Login) isFor(given Endpoint) bool {
	return l != nil && (given.URL == "" || given.URL == l.URL)
}

func (l *Login) under(given Endpoint) Endpoint {
	return Endpoint{URL: l.URL, Key: l.Key, CAFile: cmp.Or(given.CAFile, l.CAFile), Fingerprints: cmp.Or(given.Fingerprints, l.Fingerprints)}
}
