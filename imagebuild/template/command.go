package template

import (
	"encoding/json"
	"errors"
	"strings"
)

// Argv turns a recipe's command into a program and its arguments.
func Argv(command string) []string {
	var argv []string
	if json.Unmarshal([]byte(command), &argv) == nil && len(argv) > 0 {
		return argv
	}
	return []string{"/bin/sh", "-c", command}
}

// Check finds the faults that need no machine to be found.
func (r Recipe) Check() error {
	for _, command := range []string{r.Start, r.Ready} {
		if strings.Contains(strings.Join(Argv(command), ""), "\x00") {
			return errors.New("a start or ready command cannot hold a NUL character")
		}
	}
	return nil
}
