package suite

import (
	"bufio"
	"flag"
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"
)

// variable names the queue from which a test program takes its tests.
const variable = "KILN_TEST_QUEUE"

// A Queue hands tests, one at a time, to whichever test program is free, so that all end
// together however long each test takes. It listens on loopback, which a lab can be
// given. Each connection gets one line: a test's name, or nothing once all are taken.
type Queue struct {
	listener net.Listener
	names    chan string
}

// longest matches tests that would leave the other programs idle if they came last.
var longest = regexp.MustCompile(`^Test(Fleet|Upgrade|ACrash|Crashes)`)

// Serve starts a queue of these tests.
func Serve(names []string) (*Queue, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	q := &Queue{listener, make(chan string, len(names))}
	for _, first := range []bool{true, false} {
		for _, name := range names {
			if longest.MatchString(name) == first {
				q.names <- name
			}
		}
	}
	close(q.names)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			fmt.Fprintln(conn, <-q.names) // the program fails if it gets no whole line
			conn.Close()
		}
	}()
	return q, nil
}

// Port is where the queue listens.
func (q *Queue) Port() int { return q.listener.Addr().(*net.TCPAddr).Port }

// Env is the setting that has Run take its tests from the queue.
func (q *Queue) Env() string { return variable + "=" + q.listener.Addr().String() }

// Empty says whether all tests have been taken.
func (q *Queue) Empty() bool { return len(q.names) == 0 }

// Close ends the queue. It is an error if a test was never taken.
func (q *Queue) Close() error {
	q.listener.Close()
	if !q.Empty() {
		return fmt.Errorf("%d tests were never run", len(q.names))
	}
	return nil
}

// Run is m.Run, for the tests of a queue if the environment names one.
func Run(m *testing.M) (code int, err error) {
	address := os.Getenv(variable)
	if address == "" {
		return m.Run(), nil
	}
	os.Unsetenv(variable) // a test may start this program again
	flag.Parse()
	for {
		name, err := take(address)
		if err != nil {
			return code, fmt.Errorf("take a test from the queue: %w", err)
		} else if name == "" {
			return code, nil
		}
		if err := flag.Set("test.run", Pattern(name)); err != nil {
			return code, err
		}
		code = max(code, m.Run())
	}
}

func take(address string) (string, error) {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	line, err := bufio.NewReader(conn).ReadString('\n')
	return strings.TrimSpace(line), err
}
