package templates

import (
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
)

// configure gives the template its image's settings.
func (b *build) configure(digest string, config api.ImageConfig) error {
	t := b.template
	t.ImageDigest, t.Config, t.User, t.Workdir, t.Env = digest, &config, config.User, config.WorkingDir, map[string]string{}
	for _, variable := range config.Env {
		if name, value, ok := strings.Cut(variable, "="); ok && name != "" {
			t.Env[name] = value
		}
	}
	if !b.request.Autostart {
		return nil
	}
	if t.Start == "" {
		t.Start = asCommand(slices.Concat(config.Entrypoint, config.Cmd))
	}
	if t.Start == "" {
		return api.Errorf(api.CodeInvalidRequest, "the image has no ENTRYPOINT or CMD to start; add one, or use --start in place of --autostart")
	}
	if check := config.Healthcheck; t.Ready == "" && check != nil && len(check.Test) > 1 {
		switch argv := check.Test[1:]; {
		case check.Test[0] == "CMD":
			t.Ready = asCommand(argv)
		case len(config.Shell) > 0:
			t.Ready = asCommand(slices.Concat(config.Shell, argv))
		default:
			t.Ready = asCommand(append([]string{"/bin/sh", "-c"}, argv...))
		}
	}
	return nil
}

// asCommand writes argv as a recipe does. It is empty if there is no program.
func asCommand(argv []string) string {
	if len(argv) > 0 && argv[0] == "" { // ENTRYPOINT [""] undoes an earlier one
		argv = argv[1:]
	}
	if len(argv) == 0 {
		return ""
	}
	return template.Command(argv...)
}
