package attach

import (
	"context"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"golang.org/x/term"

	"github.com/kilnvm/kiln/api"
)

// makeRaw passes every key on, Ctrl-C included. in must be a terminal.
func makeRaw(in any) (restore func(), err error) {
	fd := int(in.(*os.File).Fd())
	before, err := term.MakeRaw(fd)
	if err != nil {
		return func() {}, fmt.Errorf("put the terminal in raw mode: %w", err)
	}
	return sync.OnceFunc(func() { _ = term.Restore(fd, before) }), nil
}

func terminalSize(s Streams) api.TerminalSize {
	for _, stream := range []any{s.Out, s.In} {
		if f, ok := stream.(*os.File); ok {
			if cols, rows, err := term.GetSize(int(f.Fd())); err == nil && cols > 0 && rows > 0 {
				return api.TerminalSize{Cols: cols, Rows: rows}
			}
		}
	}
	return api.TerminalSize{Cols: 80, Rows: 24}
}

func describeTerminal(r *api.ExecRequest, s Streams) {
	r.Terminal = new(terminalSize(s))
	// Not the user's own TERM, which few images have a description of.
	env := map[string]string{"TERM": "xterm-256color"}
	maps.Copy(env, r.Env)
	r.Env = env
}

// forwardResizes keeps the process's terminal, which started at sent, the size of ours.
func (p process) forwardResizes(ctx context.Context, s Streams, sent api.TerminalSize) {
	changed := make(chan os.Signal, 1)
	signal.Notify(changed, syscall.SIGWINCH)
	defer signal.Stop(changed)
	for {
		if size := terminalSize(s); size != sent && p.client.Resize(ctx, p.sandbox, p.id, size) == nil {
			sent = size
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
	}
}
