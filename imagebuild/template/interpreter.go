package template

import (
	"context"
	"embed"
	"fmt"
	"io/fs"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/api"
)

//go:embed interpreter/*.py
var interpreterSource embed.FS

// InterpreterImage is BaseImage with a Jupyter kernel, NumPy, pandas and Matplotlib, and
// the server that E2B's code interpreter SDKs call. Bake it with Autostart.
func InterpreterImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	image := base
	image.name = "interpreter"
	image.packages = slices.Concat(base.packages, []string{"python3-ipykernel", "python3-matplotlib", "python3-pandas"})
	image.config.Cmd = []string{"python3", "/opt/kiln/interpreter/server.py"}
	image.config.Healthcheck = &v1.HealthConfig{Test: []string{"CMD", "curl", "-fs", fmt.Sprintf("127.0.0.1:%d/health", api.InterpreterPort)}}
	image.files = slices.Clone(base.files)
	names, err := fs.Glob(interpreterSource, "interpreter/*")
	if err != nil {
		return "", err
	}
	for _, name := range names {
		content, err := interpreterSource.ReadFile(name)
		if err != nil {
			return "", err
		}
		image.files = append(image.files, addedFile{"opt/kiln/" + name, 0o644, string(content)})
	}
	return image.reference(ctx, o)
}
