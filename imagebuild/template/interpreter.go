package template

import (
	"context"
	"embed"
	"fmt"
	"io/fs"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/api"
)

//go:embed interpreter/*.py interpreter/*.cjs
var interpreterSource embed.FS

// interpreterWheels come from PyPI: Debian's Matplotlib is too old for e2b-charts, and a
// cell's `pip install --upgrade` then meets no package of Debian's.
var interpreterWheels = []string{
	"beautifulsoup4==4.15.0", "e2b-charts==1.1.0", "ipykernel==7.4.0", "matplotlib==3.11.2", "numpy==2.6.0", "openpyxl==3.1.5",
	"pandas==3.1.2", "pillow==13.0.0", "plotly==7.3.0", "pyyaml==6.0.5", "requests==2.34.2", "scikit-learn==1.10.0", "scipy==1.18.1",
	"seaborn==0.13.2", "sympy==1.14.0",
}

// InterpreterImage is BaseImage with a Jupyter kernel, the usual libraries for data, Node.js,
// and the server that E2B's code interpreter SDKs call. Bake it with Autostart.
func InterpreterImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	image := base.with("interpreter", "esbuild", "node-acorn", "nodejs", "npm")
	image.wheels = interpreterWheels
	image.config.Cmd = []string{"python3", "/opt/kiln/interpreter/server.py"}
	image.config.Healthcheck = &v1.HealthConfig{Test: []string{"CMD", "curl", "-fs", fmt.Sprintf("127.0.0.1:%d/health", api.InterpreterPort)}}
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
