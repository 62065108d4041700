// Command slow runs the tests that call testenv.Slow, and no others, several at a time,
// and prints how long each took. `make test-slow` is the usual way in.
package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/test/suite"
)

var (
	pick = flag.String("run", ".", "run the tests that match")
	skip = flag.String("skip", "", "leave out the tests that match")
	// A test keeps about one processor busy, except while it waits for a lease or a timer.
	jobs = flag.Int("jobs", min(runtime.NumCPU()+1, 6), "run this many tests at a time")
)

const e2e = "test/e2e"

var (
	// These share a node of their own, since E2B's SDKs see and change all that is on it.
	withSDKs = regexp.MustCompile(`^Test(E2B|WebConsole)`)
	// These have a node in the test's process, where the race detector sees it.
	withRaces = regexp.MustCompile(`Concurrent`)
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	tests, err := suite.List(os.DirFS("."))
	if err != nil {
		return err
	}
	// The appliance's tests, and those of installing, have targets of their own.
	tests = slices.DeleteFunc(tests, func(t suite.Test) bool { return !t.Slow || t.Dir == "test/appliance" || t.Dir == "test/install" })
	if tests, err = suite.Pick(tests, *pick, *skip); err != nil {
		return err
	}
	var queued, sdk []string
	raced := map[string][]string{} // by folder
	for _, t := range tests {
		switch {
		case t.Dir != e2e || withRaces.MatchString(t.Name):
			raced[t.Dir] = append(raced[t.Dir], t.Name)
		case withSDKs.MatchString(t.Name):
			sdk = append(sdk, t.Name)
		default:
			queued = append(queued, t.Name)
		}
	}

	scratch, err := os.MkdirTemp("", "kiln-slow-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	program := filepath.Join(scratch, "e2e.test")
	if len(queued)+len(sdk) > 0 {
		if output, err := exec.CommandContext(ctx, "go", "test", "-c", "-vet=off", "-o", program, "./"+e2e).CombinedOutput(); err != nil {
			return fmt.Errorf("build %s: %w\n%s", e2e, err, output)
		}
	}
	queue, err := suite.Serve(queued)
	if err != nil {
		return err
	}

	r := report{results: map[string]string{}, messages: map[string]string{}}
	endToEnd := func(pattern string, env ...string) error {
		cmd := exec.CommandContext(ctx, program, "-test.v", "-test.timeout=30m", "-test.run="+pattern)
		cmd.Dir, cmd.Env = e2e, append(os.Environ(), env...)
		return r.follow(e2e, cmd)
	}
	worker := func() error {
		if queue.Empty() {
			return nil
		}
		return endToEnd("^$", queue.Env())
	}
	// Each place goes to a worker once the fixed shares are done, so all end together.
	var group errgroup.Group
	group.SetLimit(max(*jobs, 1))
	group.Go(worker)
	if sdk != nil {
		group.Go(func() error { return endToEnd(suite.Pattern(sdk...)) })
	}
	for _, dir := range slices.Sorted(maps.Keys(raced)) {
		group.Go(func() error {
			cmd := exec.CommandContext(ctx, "test/race.sh", "-count=1", "-v", "-timeout=30m", "-run", suite.Pattern(raced[dir]...), "./"+dir)
			return r.follow(dir, cmd)
		})
	}
	for range *jobs - 1 {
		group.Go(worker)
	}
	return errors.Join(group.Wait(), queue.Close(), r.sum(tests))
}

// A report prints each test's result as it comes.
type report struct {
	mu       sync.Mutex
	results  map[string]string // PASS, FAIL or SKIP, by folder and name
	messages map[string]string // of a test that failed, for the summary
}

var result = regexp.MustCompile(`--- (PASS|FAIL|SKIP): (\w+) \(([\d.]+s)\)`)

// follow runs a test program. Of its output it prints only the reasons for skips, unless
// it fails: then all but that of the tests that passed.
func (r *report) follow(dir string, cmd *exec.Cmd) error {
	output, input := io.Pipe()
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = input, input, time.Minute
	began, ended := time.Now(), make(chan error, 1)
	go func() {
		ended <- cmd.Run()
		input.Close()
	}()
	var kept []string
	current := 0 // where the running test's lines begin
	for lines := bufio.NewReader(output); ; {
		line, err := lines.ReadString('\n')
		kept = append(kept, line)
		if err != nil {
			break
		}
		match := result.FindStringSubmatch(line)
		if match == nil {
			continue
		}
		r.mu.Lock()
		r.results[dir+" "+match[2]] = match[1]
		fmt.Printf("%s %8s  %s %s\n", match[1], match[3], dir, match[2])
		if match[1] == "SKIP" && len(kept) > 1 {
			fmt.Print(kept[len(kept)-2])
		}
		if match[1] == "FAIL" {
			r.messages[dir+" "+match[2]] = lastMessages(kept[current:])
		} else {
			kept = kept[:current]
		}
		r.mu.Unlock()
		current = len(kept)
	}
	if err := <-ended; err != nil {
		fmt.Printf("=== %s failed\n%s", dir, strings.Join(kept, ""))
		return fmt.Errorf("%s: %w", dir, err)
	}
	fmt.Printf("ok   %7.0fs   %s, one process\n", time.Since(began).Seconds(), dir)
	return nil
}

var message = regexp.MustCompile(`^\s+\w+\.go:\d+: .{0,300}`)

// lastMessages returns how a test's last messages begin. In its whole output they are lost among logs.
func lastMessages(lines []string) string {
	var found []string
	for _, line := range lines {
		if m := message.FindString(line); m != "" {
			found = append(found, "\n"+m)
		}
	}
	return strings.Join(found[max(len(found)-8, 0):], "")
}

// sum prints the totals. It is an error if a test has failed, or has no result.
func (r *report) sum(tests []suite.Test) error {
	counts := map[string]int{}
	var failures []error
	for _, t := range tests {
		result := r.results[t.Dir+" "+t.Name]
		if result != "PASS" && result != "SKIP" {
			failures = append(failures, fmt.Errorf("%s %s: %s%s", t.Dir, t.Name, cmp.Or(result, "no result"), r.messages[t.Dir+" "+t.Name]))
		}
		counts[result]++
	}
	fmt.Printf("%d passed, %d failed, %d skipped\n", counts["PASS"], len(failures), counts["SKIP"])
	return errors.Join(failures...)
}
