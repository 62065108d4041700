package spawn

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
)

func shell(script string, extra ...*os.File) (string, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer r.Close()
	pid, err := Start(Command{Path: "/bin/sh", Args: []string{"-c", script}, Dir: "/usr", Files: append([]*os.File{r, w, w}, extra...)})
	if _ = w.Close(); err != nil {
		return "", err
	}
	output, err := io.ReadAll(r)
	_, waitErr := syscall.Wait4(pid, nil, 0, nil)
	return strings.Join(strings.Fields(string(output)), " "), errors.Join(err, waitErr)
}

// Collections and timers run meanwhile, since the runtime does their work on any thread.
func TestAChildHasWhatItIsGivenAndNoMore(t *testing.T) {
	var all sync.WaitGroup
	for i := range 40 {
		all.Go(func() {
			path := filepath.Join(t.TempDir(), fmt.Sprint(i))
			extra, err := os.Create(path)
			if err != nil {
				t.Error(err)
				return
			}
			defer extra.Close()
			runtime.GC()
			got, err := shell(`pwd; echo "[$HOME]"; /bin/ls /proc/$$/fd; /bin/readlink /proc/$$/fd/3`, extra)
			if want := "/usr [] 0 1 2 3 " + path; got != want || err != nil {
				t.Errorf("the child printed %q, %v; want %q", got, err, want)
			}
		})
	}
	all.Wait()
}

func TestTheThreadsHoldNoneOfTheCallersFiles(t *testing.T) {
	path := filepath.Join(t.TempDir(), "held")
	held, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	thread, err := newThread()
	if err != nil {
		t.Fatal(err)
	}
	defer close(thread.calls)
	if _, err := shell(":", held); errors.Join(err, held.Close()) != nil {
		t.Fatal(err)
	}
	links, _ := filepath.Glob("/proc/self/task/*/fd/*")
	for _, link := range links {
		if target, _ := os.Readlink(link); target == path {
			t.Errorf("%s is still the file", link)
		}
	}
	if len(links) == 0 {
		t.Error("no descriptor was looked at")
	}
}

func TestAFailureNamesTheProgram(t *testing.T) {
	_, err := Start(Command{Path: "/no/such/program", Files: []*os.File{os.Stdin}})
	if !errors.Is(err, os.ErrNotExist) || !strings.Contains(err.Error(), "/no/such/program") {
		t.Errorf("the error is %v", err)
	}
}

// BenchmarkStart compares the time that a start takes with few files open and with nearly all that
// the limit allows, up to 18,000.
func BenchmarkStart(b *testing.B) {
	var limit syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
	for _, open := range []int{0, int(min(limit.Cur*9/10, 18_000))} {
		for range open {
			f, err := os.Open(os.DevNull)
			if err != nil {
				b.Fatal(err)
			}
			defer f.Close()
		}
		for name, start := range map[string]func() (int, error){
			"usual": func() (int, error) { return syscall.ForkExec("/bin/true", []string{"true"}, nil) },
			"spawn": func() (int, error) { return Start(Command{Path: "/bin/true", Files: []*os.File{os.Stdin}}) },
		} {
			b.Run(fmt.Sprint(name, "/", open), func(b *testing.B) {
				for b.Loop() {
					pid, err := start()
					if err != nil {
						b.Fatal(err)
					}
					_, _ = syscall.Wait4(pid, nil, 0, nil)
				}
			})
		}
	}
}
