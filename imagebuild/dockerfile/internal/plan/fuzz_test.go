package plan

import (
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// A text is refused with its name, or planned so that each stage follows its parent.
func FuzzDockerfile(f *testing.F) {
	testenv.Seed(f,
		"ARG V=1\nFROM a:${V:-2} AS one\nENV A=\"b c\" D=${A/b/e}\nWORKDIR $D\nRUN --mount=type=cache,target=/c,id=x <<E\necho $A\nE\nFROM one\nCOPY --from=0 --chmod=u+x --chown=1:2 a* /b/\n",
		"# escape=`\nFROM --platform=$BUILDPLATFORM scratch\nADD --checksum=sha256:00 http://a.test/f /f\nEXPOSE 80-82/udp\nVOLUME [\"/v\"]\nUSER a:b\nLABEL a=b `\n c=d\n",
		"FROM a\nSHELL [\"sh\",\"-c\"]\nONBUILD RUN x\nHEALTHCHECK --interval=1s CMD x\nSTOPSIGNAL 9\nENTRYPOINT x\nCMD [\"y\"]\nCOPY <<E /f\n$X\nE\nRUN --mount=type=secret,id=s,env=S --mount=from=b,source=/,target=/m x\n",
	)
	f.Fuzz(func(t *testing.T, text string) {
		var stages []*Stage
		file, err := Parse(api.Dockerfile{Text: text})
		if err == nil {
			stages, err = file.Plan(func(name, _ string) (*Image, error) { return &Image{ID: name}, nil })
		}
		if err != nil && !strings.Contains(err.Error(), "Dockerfile") {
			t.Errorf("the error does not name the file: %v", err)
		}
		for i, s := range stages {
			if s.Parent != nil && !slices.Contains(stages[:i], s.Parent) {
				t.Errorf("stage %d comes before its parent", i)
			}
		}
	})
}
