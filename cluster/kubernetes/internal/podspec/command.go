package podspec

import (
	"regexp"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

// Argv is the container's command, given its image and its variables.
func (w *Workload) Argv(image *api.ImageConfig, env map[string]string) ([]string, error) {
	var argv []string
	for _, word := range slices.Concat(w.Command, w.Args) {
		argv = append(argv, Expand(word, env))
	}
	if len(w.Command) == 0 && image != nil {
		if len(w.Args) == 0 {
			argv = image.Cmd
		}
		argv = slices.Concat(image.Entrypoint, argv)
	}
	if len(argv) == 0 {
		return nil, report.Invalid("the image %s has no ENTRYPOINT or CMD; give the container a command, such as [sleep, infinity]", w.Image)
	}
	return argv, nil
}

var reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// Expand replaces each $(NAME) that env has, and $$ by $, as Kubernetes does.
func Expand(text string, env map[string]string) string {
	return reference.ReplaceAllStringFunc(text, func(match string) string {
		if match == "$$" {
			return "$"
		}
		if value, ok := env[match[2:len(match)-1]]; ok {
			return value
		}
		return match
	})
}
