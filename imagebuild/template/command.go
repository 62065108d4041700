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

// Command undoes Argv. It is a JSON array, and so one line whatever argv holds.
func Command(argv ...string) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(argv) // strings always can be
	return strings.TrimSpace(text.String())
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
