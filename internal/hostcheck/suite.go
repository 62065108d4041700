package hostcheck

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// Suites are the programs that `make suites` compiles from the project's own tests. A host has
// them in lib/kiln, and a checkout beside kiln.
var Suites = []string{"kiln-conformance", "kiln-containment"}

func (r *run) conformance(ctx context.Context) (api.Check, error) {
	return r.suite(ctx, Suites[0], "TestConformance")
}

func (r *run) containment(ctx context.Context) (api.Check, error) {
	return r.suite(ctx, Suites[1], "TestContainment")
}

// suite starts guests of its own, on the VMM, the kernel and the file system that the node has.
func (r *run) suite(ctx context.Context, name, test string) (api.Check, error) {
	self, err := os.Executable()
	if err != nil {
		return api.Check{}, err
	}
	bin := filepath.Dir(self)
	program, err := exec.LookPath(filepath.Join(bin, name))
	if err != nil {
		program, err = exec.LookPath(filepath.Join(bin, "../lib/kiln", name))
	}
	if err != nil {
		return api.Check{}, fmt.Errorf("%s is not installed; the package and the appliance have it, and in a checkout `make suites` builds it", name)
	}
	// The node empties that folder at its start, should this program be killed.
	scratch, err := os.MkdirTemp(filepath.Join(r.Doctor.DataDir, "builds"), "check-")
	if err != nil {
		return api.Check{}, err
	}
	defer os.RemoveAll(scratch)
	cmd := exec.CommandContext(ctx, program, "-test.v", "-test.timeout=0", "-test.run=^"+test+"$")
	cmd.Env = append(os.Environ(), "PATH="+bin+":"+os.Getenv("PATH"), "TMPDIR="+scratch, "KILN_TEST_GUESTS=1", "KILN_TEST_BIN="+bin,
		"KILN_TEST_VMM="+r.node.Platform.VMM, "KILN_TEST_KERNEL="+r.Doctor.Kernel, "KILN_URL=", "KILN_API_KEY=", "KILN_FINGERPRINT=")
	if r.Doctor.Firecracker != "" {
		cmd.Env = append(cmd.Env, "KILN_FIRECRACKER="+r.Doctor.Firecracker)
	}
	printed, err := cmd.StdoutPipe()
	if cmd.Stderr = cmd.Stdout; err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return api.Check{}, err
	}
	var output strings.Builder
	for lines := bufio.NewReader(printed); err == nil; {
		var line string
		line, err = lines.ReadString('\n')
		output.WriteString(line)
		if part, begins := strings.CutPrefix(line, "=== RUN   "+test+"/"); begins && !strings.Contains(part, "/") {
			r.tell(strings.ReplaceAll(strings.TrimSpace(part), "_", " "))
		}
	}
	return judgeSuite(output.String(), test, cmd.Wait()), nil
}

var outcome = regexp.MustCompile(`(?m)^ *--- (PASS|FAIL|SKIP): (\S+)`)

// judgeSuite reads what a test has printed. A part that was skipped has shown nothing of the host.
func judgeSuite(output, test string, exit error) (result api.Check) {
	count, passed := map[string]int{}, false
	for _, line := range outcome.FindAllStringSubmatch(output, -1) {
		if line[2] == test {
			passed = line[1] == "PASS"
		} else if count[line[1]]++; line[1] != "PASS" {
			result.Detail += line[1] + " " + line[2] + "\n"
		}
		if line[1] != "PASS" {
			result.Detail += saidBy(output, line[2])
		}
	}
	result.Summary = fmt.Sprintf("%d passed, %d failed, %d skipped", count["PASS"], count["FAIL"], count["SKIP"])
	switch {
	case !passed || exit != nil || count["PASS"] == 0:
		if result.Verdict = api.VerdictFail; result.Detail == "" {
			result.Detail = fmt.Sprintf("%v\n%s", exit, output[max(0, len(output)-mostSaid):])
		}
	case count["SKIP"] > 0:
		result.Verdict = api.VerdictWarn
	}
	return result
}

const mostSaid = 4000

// saidBy returns the lines that one test has logged.
func saidBy(output, test string) string {
	var said strings.Builder
	var speaker string
	for line := range strings.Lines(output) {
		if fields := strings.Fields(line); len(fields) >= 3 && (fields[0] == "===" || fields[0] == "---") {
			if speaker = fields[2]; fields[0] == "---" {
				speaker = ""
			}
		} else if speaker == test && said.Len() < mostSaid {
			said.WriteString(line)
		}
	}
	return said.String()
}
