// Package envfile reads variables in the form of Docker's --env and --env-file.
package envfile

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/kilnvm/kiln/internal/textfile"
)

// Merge returns the variables of files and then of assignments; the last of a name
// wins. Each is NAME=VALUE, where quotes are part of the value, or a bare NAME,
// which takes this process's value if it has one. Files may also have blank lines
// and comments. Errors never quote a line, since it may hold a secret.
func Merge(files, assignments []string) (map[string]string, error) {
	env := map[string]string{}
	for _, file := range files {
		content, err := textfile.Read(file)
		if err != nil {
			return nil, fmt.Errorf("read variables: %w", err)
		}
		for i, line := range strings.Split(string(content), "\n") {
			line = strings.TrimLeftFunc(strings.TrimSuffix(line, "\r"), unicode.IsSpace)
			if line == "" || line[0] == '#' {
				continue
			}
			if err := assign(env, strings.TrimPrefix(line, "export ")); err != nil {
				return nil, fmt.Errorf("%s, line %d: %w", file, i+1, err)
			}
		}
	}
	for _, assignment := range assignments {
		if err := assign(env, assignment); err != nil {
			return nil, fmt.Errorf("--env: %w", err)
		}
	}
	return env, nil
}

func assign(env map[string]string, text string) error {
	name, value, set := strings.Cut(text, "=")
	if !set {
		name = strings.TrimSpace(name)
		value, set = os.LookupEnv(name)
	}
	switch {
	case !utf8.ValidString(name+value) || strings.ContainsRune(text, 0):
		return errors.New("a variable must be UTF-8 text")
	case name == "" || strings.ContainsFunc(name, unicode.IsSpace):
		return errors.New("write NAME=VALUE, with no space in or after the name")
	case set:
		env[name] = value
	}
	return nil
}
