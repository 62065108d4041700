package kernel

import (
	"embed"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
)

//go:embed config/*.config
var fragments embed.FS

// tunedConfig returns the fragments, joined in the order of their names.
func tunedConfig() string {
	// Neither call can fail on embedded files.
	names, _ := fs.Glob(fragments, "config/*.config")
	var all strings.Builder
	for _, name := range names {
		text, _ := fragments.ReadFile(name)
		all.Write(text)
	}
	return all.String()
}

// tunedName identifies the options in the fragments, so that a changed comment
// costs no compile.
func tunedName() string {
	var lines []string
	for name, value := range parseConfig(tunedConfig()) {
		lines = append(lines, name+"="+value)
	}
	slices.Sort(lines)
	return flavorTuned + "-" + key(lines...)
}

// parseConfig maps each option in Kconfig's format to its value, which is "n"
// for one that is not set.
func parseConfig(text string) map[string]string {
	options := map[string]string{}
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		if name, ok := strings.CutSuffix(line, " is not set"); ok {
			line = strings.TrimPrefix(name, "# ") + "=n"
		}
		if name, value, ok := strings.Cut(line, "="); ok && strings.HasPrefix(name, "CONFIG_") {
			options[name] = value
		}
	}
	return options
}

// checkConfig names every option whose value in got is not that in wanted.
// Kconfig drops an option in silence when it is unknown or lacks a dependency.
func checkConfig(wanted, got string) error {
	asked, actual := parseConfig(wanted), parseConfig(got)
	var wrong []string
	for _, name := range slices.Sorted(maps.Keys(asked)) {
		value, ok := actual[name]
		if !ok {
			value = "n"
		}
		if value != asked[name] {
			wrong = append(wrong, fmt.Sprintf("%s is %s, not %s", name, value, asked[name]))
		}
	}
	if len(wrong) > 0 {
		return fmt.Errorf("options did not take effect (they are written for Linux %s): %s", series, strings.Join(wrong, "; "))
	}
	return nil
}
