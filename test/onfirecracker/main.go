// Command onfirecracker runs the VMM conformance suite and the end-to-end suite on
// real Firecracker with the tuned kernel: directly if this process can use KVM, and
// otherwise in the lab. `make test-lab` is the usual way in.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/doctor"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/test/releases"
	"github.com/kilnvm/kiln/test/suite"
	"github.com/kilnvm/kiln/test/workloads"
)

var (
	probe  = flag.Bool("probe", false, "only find or download Firecracker, and print its path unless there is none to be had")
	tests  = flag.String("run", ".", "run the tests that match")
	skip   = flag.String("skip", "", "leave out the tests that match")
	bench  = flag.String("bench", "", "run the benchmarks that match, and no tests")
	before = flag.String("before", "", "the commit that BenchmarkBefore compares with")
	labs   = flag.Int("labs", min(runtime.NumCPU(), 4), "share the tests among this many labs, of one processor each")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		say(err.Error())
		os.Exit(1)
	}
}

func say(line string) { fmt.Fprintln(os.Stderr, line) }

// A kit is the test programs and all that they need.
type kit struct {
	firecracker hostinfo.Firecracker
	earlier     hostinfo.Firecracker // zero if there is none
	cache, bin  string
	release1    string // the folder of its programs
	before      string // likewise, if there is one
	direct      bool
	weed        bool     // the lab needs a SeaweedFS of its own
	bucket      []string // the lab's flags for reaching it, if there is one
}

func run(ctx context.Context) (err error) {
	chosen, err := choose()
	if err != nil {
		return err
	}
	s := kit{direct: hostinfo.UsableKVM() == nil && os.Geteuid() == 0}
	s.firecracker, err = findFirecracker(ctx)
	if *probe && errors.Is(err, errNoneToBeHad) {
		say(err.Error())
		return nil
	} else if err != nil {
		return err
	} else if *probe {
		fmt.Println(s.firecracker.Path)
		return nil
	}
	if s.cache, err = cache.Dir(); err != nil {
		return err
	}
	s.earlier, _ = releases.EarlierFirecracker() // the tests that need it say so
	// The jailer makes device nodes, which a /tmp mounted nodev would not open.
	if s.bin, err = os.MkdirTemp("/var/tmp", "kiln-suite-"); err != nil {
		return err
	}
	defer os.RemoveAll(s.bin)
	if err := s.prepare(ctx); err != nil {
		return err
	}
	s.weed = os.Getenv("KILN_TEST_FLEET") != "" || slices.Contains(chosen["e2e.test"], "TestCloudAccessToAWS")
	if !s.direct && needsBucket(chosen) {
		var stop func()
		if s.bucket, stop, err = serveBucket(ctx, s.bin+"-bucket"); err != nil {
			return err
		}
		defer stop()
	}
	if *bench != "" {
		return s.start(ctx, "", nil, "e2e.test", "-test.run=^$", "-test.benchtime=5x", "-test.bench="+*bench)
	}
	return s.share(ctx, chosen)
}

// choose returns the names of the tests to run, by their program.
func choose() (map[string][]string, error) {
	all, err := suite.List(os.DirFS("."))
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(t suite.Test) bool { return t.Dir != "test/e2e" && t.Dir != "internal/microvm" })
	picked, err := suite.Pick(all, *tests, *skip)
	chosen := map[string][]string{}
	for _, t := range picked {
		program := filepath.Base(t.Dir) + ".test"
		chosen[program] = append(chosen[program], t.Name)
	}
	return chosen, err
}

// share runs the tests in labs side by side. Those of the end-to-end suite come last, and
// from a queue, so that the labs end together.
func (s kit) share(ctx context.Context, chosen map[string][]string) error {
	var group errgroup.Group
	group.SetLimit(1)
	if !s.direct {
		group.SetLimit(max(*labs, 1))
	}
	whole := func(program string) {
		if names := chosen[program]; names != nil {
			group.Go(func() error {
				return s.start(ctx, program, nil, program, "-test.v", "-test.run="+suite.Pattern(names...))
			})
		}
	}
	whole("microvm.test")
	workers := min(*labs, len(chosen["e2e.test"]))
	if s.direct || workers < 2 {
		whole("e2e.test")
		return group.Wait()
	}
	queue, err := suite.Serve(chosen["e2e.test"])
	if err != nil {
		return errors.Join(err, group.Wait())
	}
	for i := range workers {
		group.Go(func() error {
			if queue.Empty() {
				return nil
			}
			return s.start(ctx, fmt.Sprint("e2e.test ", i+1), queue, "e2e.test", "-test.v", "-test.run=^$")
		})
	}
	return errors.Join(group.Wait(), queue.Close())
}

var errNoneToBeHad = errors.New("there is no Firecracker to test")

func findFirecracker(ctx context.Context) (hostinfo.Firecracker, error) {
	found, err := hostinfo.FindFirecracker("")
	if !errors.Is(err, hostinfo.ErrNoFirecracker) {
		return found, err
	}
	if err := doctor.Fix(ctx, doctor.Options{Progress: say}, doctor.NeedFirecracker); err != nil {
		return found, fmt.Errorf("%w (%w); set KILN_FIRECRACKER to one with its jailer beside it", errNoneToBeHad, err)
	}
	return hostinfo.FindFirecracker("")
}

// prepare builds what the lab, which has no network, could not get by itself.
func (s *kit) prepare(ctx context.Context) error {
	if options := (kernel.Options{Progress: say}); kernel.Tuned(options) == nil {
		if err := doctor.Fix(ctx, doctor.Options{Progress: say}, doctor.NeedKernel); err != nil {
			return err
		}
		if _, err := kernel.Build(ctx, options); err != nil {
			return err
		}
	}
	if _, err := kernel.Stock(ctx, kernel.Options{Progress: say}); err != nil {
		return err
	}
	if err := makeImages(ctx); err != nil {
		return err
	}
	release, err := releases.Checkout(ctx, 1)
	if err != nil {
		return err
	}
	s.release1 = filepath.Join(release, "bin")
	if *before != "" {
		if s.before, err = releases.Before(ctx, *before); err != nil {
			return err
		}
	}
	for _, args := range [][]string{
		{"build", "-ldflags=-s -w", "-o", s.bin, "./cmd/...", "./test/lab"},
		{"test", "-c", "-vet=off", "-o", s.bin, "./test/e2e", "./internal/microvm"},
	} {
		build := exec.CommandContext(ctx, "go", args...)
		build.Env = append(os.Environ(), "CGO_ENABLED=0") // a guest has no C library for its agent
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("go %s: %w\n%s", args[0], err, output)
		}
	}
	return nil
}

func makeImages(ctx context.Context) error {
	options := template.BaseOptions{Progress: say}
	if _, err := template.BaseImage(ctx, options); err != nil {
		return err
	}
	if _, err := workloads.Systemd(ctx); err != nil {
		return err
	}
	if os.Getenv("KILN_TEST_FLEET") != "" || *bench != "" {
		if _, err := workloads.Storage(ctx); err != nil {
			return err
		}
	}
	if os.Getenv("KILN_TEST_SDK") != "" {
		if _, err := template.InterpreterImage(ctx, options); err != nil {
			return err
		}
	}
	if os.Getenv("KILN_TEST_WORKLOADS") != "" {
		return workloads.ForTheLab(ctx, options)
	}
	return nil
}

// start runs a test program. Given a title, it prints the output in one piece at the
// end, so that labs side by side do not mix their lines.
func (s kit) start(ctx context.Context, title string, queue *suite.Queue, program string, args ...string) error {
	env := []string{
		"KILN_TEST_GUESTS=1", "KILN_TEST_SLOW=1", "KILN_TEST_VMM=firecracker",
	}
	for _, name := range []string{"KILN_TEST_SOAK", "KILN_TEST_ENDURE", "KILN_TEST_CONTAINMENT", "KILN_TEST_FLEET", "KILN_TEST_SDK", "KILN_TEST_WORKLOADS", "KILN_BENCH_SAMPLES", "KILN_BENCH_ONLY", "KILN_BENCH_SHRINK"} {
		env = append(env, name+"="+os.Getenv(name))
	}
	env, args = append(env, releases.BeforeVariable+"="+s.before), append(args, "-test.timeout=0")
	var cmd *exec.Cmd
	if s.direct {
		cmd = exec.CommandContext(ctx, filepath.Join(s.bin, program), args...)
		cmd.Env = append(append(os.Environ(), env...), "KILN_TEST_BIN="+s.bin, "KILN_FIRECRACKER="+s.firecracker.Path, "TMPDIR=/var/tmp")
	} else {
		flags := []string{
			"--timeout=3h", "--put", s.bin + "=/opt/kiln", "--put", s.release1 + "=/cache/releases/1/bin",
			"--put", s.firecracker.Path + "=/opt/vmm/firecracker", "--put", s.firecracker.Jailer + "=/opt/vmm/jailer",
			"--put", filepath.Join(s.cache, "kernel") + "=/cache/kernel", "--put", filepath.Join(s.cache, "base") + "=/cache/base",
		}
		if sdk := os.Getenv("KILN_TEST_SDK"); sdk != "" {
			flags = append(flags, "--put", sdk+"="+sdk, "--put", filepath.Join(s.cache, "interpreter")+"=/cache/interpreter")
		}
		if os.Getenv("KILN_TEST_WORKLOADS") != "" {
			flags = append(flags, "--memory=6GiB")
			for _, images := range []string{"desktop", "dev", "docker"} {
				flags = append(flags, "--put", filepath.Join(s.cache, images)+"=/cache/"+images)
			}
		}
		if s.before != "" {
			flags = append(flags, "--put", s.before+"="+s.before)
		}
		if s.earlier.Path != "" {
			flags = append(flags, "--put", s.earlier.Path+"=/opt/earlier/firecracker", "--put", s.earlier.Jailer+"=/opt/earlier/jailer", "--env", releases.EarlierFirecrackerVariable+"=/opt/earlier/firecracker")
		}
		flags = append(flags, s.bucket...)
		if queue != nil {
			flags = append(flags, "--loopback", fmt.Sprint(queue.Port()), "--env", queue.Env())
		}
		// Without it, a fleet in the lab shares a folder.
		if weed, err := exec.LookPath("weed"); err == nil && s.weed {
			flags = append(flags, "--put", weed+"=/usr/local/bin/weed")
		}
		for _, variable := range append(env, "KILN_TEST_LAB=1", "KILN_TEST_BIN=/opt/kiln", "KILN_FIRECRACKER=/opt/vmm/firecracker", "KILN_CACHE_DIR=/cache") {
			flags = append(flags, "--env", variable)
		}
		cmd = exec.CommandContext(ctx, filepath.Join(s.bin, "lab"), append(append(flags, "--", "/opt/kiln/"+program), args...)...)
	}
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if title != "" && !s.direct && *labs > 1 {
		say("Started " + title + " in a lab")
		var output bytes.Buffer
		cmd.Stdout, cmd.Stderr = &output, &output
		began := time.Now()
		defer func() {
			fmt.Printf("=== %s, on Firecracker %s in the lab, took %.0f s\n%s", title, s.firecracker.Version, time.Since(began).Seconds(), &output)
		}()
	}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s failed on Firecracker: %w", program, err)
	}
	return nil
}
