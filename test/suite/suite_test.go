package suite

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"sync"
	"testing"
	"testing/fstest"
)

func TestMain(m *testing.M) {
	code, err := Run(m)
	if err != nil {
		fmt.Println(err)
		code = 1
	}
	os.Exit(code)
}

func TestSlowTestsAreToldFromQuickOnes(t *testing.T) {
	got, err := List(fstest.MapFS{
		"storetest/s3.go": {Data: []byte(`package storetest; func S3(t T) { testenv.Slow(t) }`)},
		"a/a_test.go": {Data: []byte(`package a
			func TestMain(m M) {}
			func TestQuick(t T) { other(t) }
			func TestItself(t T) { testenv.Slow(t); t.Run("", func(t T) { testenv.Slow(t) }) }
			func TestThroughTwo(t T) { x := must(fixture(t)) }
			func TestSubtest(t T) { t.Run("", func(t T) { fixture(t) }) }
			func TestBranch(t T) { if x { fixture(t) } }
			func TestMethod(t T) { t.Run("", s.part) }
			func fixture(t T) { storetest.S3(t) }
			func (s S) part(t T) { testenv.Slow(t) }`)},
		"b/b_test.go": {Data: []byte(`package a; func TestNamesake(t T) { fixture(t) }; func fixture(t T) {}`)},
	})
	want := []Test{
		{Dir: "a", Name: "TestQuick"},
		{Dir: "a", Name: "TestItself", Slow: true},
		{Dir: "a", Name: "TestThroughTwo", Slow: true},
		{Dir: "a", Name: "TestSubtest", PartlySlow: true},
		{Dir: "a", Name: "TestBranch", PartlySlow: true},
		{Dir: "a", Name: "TestMethod", PartlySlow: true},
		{Dir: "b", Name: "TestNamesake"},
	}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}

func TestEveryTestIsInOneTier(t *testing.T) {
	tests, err := List(os.DirFS("../.."))
	if err != nil || !slices.ContainsFunc(tests, func(t Test) bool { return t.Slow }) {
		t.Fatalf("found no slow test among %d: %v", len(tests), err)
	}
	for _, test := range tests {
		if test.PartlySlow {
			t.Errorf("a part of %s in %s is slow, and would never run; make that a test of its own, or call testenv.Slow first", test.Name, test.Dir)
		}
	}
}

// These two are run by the next, which can have one fail.
func TestQueued(t *testing.T) {
	if os.Getenv("FAIL") == t.Name() {
		t.Error("was asked to fail")
	}
}

func TestQueuedToo(t *testing.T) { TestQueued(t) }

func TestProgramsShareAQueue(t *testing.T) {
	work := func(q *Queue, fail string) (results []string, err error) {
		cmd := exec.Command(os.Args[0], "-test.v")
		cmd.Env = append(os.Environ(), q.Env(), "FAIL="+fail)
		output, err := cmd.Output()
		return regexp.MustCompile(`(PASS|FAIL): \w+`).FindAllString(string(output), -1), err
	}
	serve := func() *Queue {
		q, err := Serve([]string{"TestQueued", "TestQueuedToo"})
		if err != nil {
			t.Fatal(err)
		}
		return q
	}

	q, results := serve(), make([][]string, 3)
	var programs sync.WaitGroup
	for i := range results {
		programs.Go(func() {
			var err error
			if results[i], err = work(q, ""); err != nil {
				t.Error(err)
			}
		})
	}
	programs.Wait()
	if got, err := slices.Sorted(slices.Values(slices.Concat(results...))), q.Close(); err != nil || !slices.Equal(got, []string{"PASS: TestQueued", "PASS: TestQueuedToo"}) {
		t.Errorf("three programs ran %q, %v; want each test once", got, err)
	}

	q = serve()
	defer q.Close()
	if got, err := work(q, "TestQueued"); err == nil || !slices.Equal(got, []string{"FAIL: TestQueued", "PASS: TestQueuedToo"}) {
		t.Errorf("got %q, %v; want a failure that the next test does not hide", got, err)
	}

	q = serve()
	if q.Close() == nil {
		t.Error("a queue that nobody read passes")
	}
	if got, err := work(q, ""); err == nil {
		t.Errorf("a program whose queue has gone passes, with %q", got)
	}
}
