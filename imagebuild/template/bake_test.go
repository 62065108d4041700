package template

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/imagebuild/internal/transcript"
)

// scripted is a machine whose commands are named for what they do.
type scripted struct {
	tries    atomic.Int32
	captured bool
}

func (*scripted) Boot(context.Context) error { return nil }

func (m *scripted) Capture(context.Context) error {
	m.captured = true
	return nil
}

func (m *scripted) Run(ctx context.Context, _ string, argv []string, output io.Writer) (int, error) {
	switch command := argv[len(argv)-1]; command {
	case "hang":
		<-ctx.Done()
		return 0, ctx.Err()
	case "fail":
		_, _ = io.WriteString(output, strings.Repeat("noise\n", 5000)+"the reason")
		return 3, nil
	case "third time lucky":
		return max(3-int(m.tries.Add(1)), 0), nil
	case "missing":
		return 0, errors.New("no such program")
	}
	return 0, nil
}

func TestBake(t *testing.T) {
	const short = 300 * time.Millisecond
	for _, test := range []struct {
		recipe Recipe
		want   []string // in the error
	}{
		{Recipe{}, nil},
		{Recipe{Start: "hang", Ready: "third time lucky"}, nil},
		{Recipe{Start: "daemonize", Ready: "third time lucky"}, nil},
		{Recipe{Start: "fail"}, []string{"start command exited with status 3", "the reason"}},
		{Recipe{Start: "fail", Ready: "hang"}, []string{"start command exited with status 3"}},
		{Recipe{Start: `["missing"]`}, []string{"start command: no such program"}},
		{Recipe{Ready: "missing"}, []string{"ready command: no such program"}},
		{Recipe{Start: "hang", Ready: "fail", ReadyTimeout: short}, []string{"within 300ms", "status was 3", "the reason"}},
		{Recipe{Ready: "hang", ReadyTimeout: short}, []string{"never ended"}},
	} {
		m, lines := &scripted{}, 0
		err := Bake(t.Context(), m, test.recipe, func(string) { lines++ })
		if failed := test.want != nil; errors.Is(err, ErrNotReady) != failed || m.captured == failed || lines > loggedLines+10 {
			t.Errorf("%+v: captured is %v after %d lines, with the error %v", test.recipe, m.captured, lines, err)
			continue
		}
		for _, phrase := range test.want {
			if !strings.Contains(err.Error(), phrase) || len(err.Error()) > 4*transcript.TailSize {
				t.Errorf("%+v: the error lacks %q, or is too long: %.300v", test.recipe, phrase, err)
			}
		}
	}
}

func TestArgv(t *testing.T) {
	for command, want := range map[string]string{
		`["/app", "a b"]`: "/app|a b",
		`[ -e /ready ]`:   "/bin/sh|-c|[ -e /ready ]",
		`[]`:              "/bin/sh|-c|[]",
	} {
		if got := strings.Join(Argv(command), "|"); got != want {
			t.Errorf("Argv(%s) = %s, want %s", command, got, want)
		}
	}
}
