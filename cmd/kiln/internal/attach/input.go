package attach

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

// Input goes in requests of what has been read so far, not in one long request,
// so that a node that restarts between two of them loses nothing.
const (
	readSize    = 64 << 10
	requestSize = 1 << 20
)

// Feed sends in to a process, and then the end of its input. It returns once either has ended.
func Feed(ctx context.Context, c *api.Client, sandbox, id string, in io.Reader) error {
	return process{c, sandbox, id}.forwardInput(ctx, in, false)
}

// forwardInput sends in to the process until either ends. With lossy, as for
// typing, what may not have arrived is dropped; else that is an error.
func (p process) forwardInput(ctx context.Context, in io.Reader, lossy bool) error {
	chunks := make(chan []byte, requestSize/readSize)
	var readErr error // valid once chunks is closed
	// Nothing can interrupt a read of standard input, so this is not waited for.
	go func() {
		defer close(chunks)
		buffer := make([]byte, readSize)
		for readErr == nil {
			var n int
			if n, readErr = in.Read(buffer); n == 0 {
				continue
			}
			select {
			case chunks <- bytes.Clone(buffer[:n]):
			case <-ctx.Done():
				return
			}
		}
	}()
	for open := true; open; {
		var data []byte
		select {
		case <-ctx.Done():
			return nil
		case data, open = <-chunks:
		}
		for len(chunks) > 0 && len(data) < requestSize {
			data = append(data, <-chunks...)
		}
		if !open && !errors.Is(readErr, io.EOF) {
			return fmt.Errorf("read standard input: %w", readErr)
		}
		switch err := p.send(ctx, data, !open); {
		case err == nil:
		case unwanted(err):
			return nil
		case !lossy:
			return fmt.Errorf("some input may not have arrived, so the command was stopped: %w", err)
		}
	}
	return nil
}

// send waits for a node that is away, for as long as the output's stream does.
func (p process) send(ctx context.Context, data []byte, last bool) error {
	for {
		err := p.client.Input(ctx, p.sandbox, p.id, bytes.NewReader(data), last)
		if op, ok := errors.AsType[*net.OpError](err); !ok || op.Op != "dial" {
			return err
		}
		if err := retry.Sleep(ctx, 100*time.Millisecond); err != nil {
			return err
		}
	}
}

// unwanted reports whether the process, or its sandbox, takes no more input. The
// output's stream has the rest of that story.
func unwanted(err error) bool {
	switch api.CodeOf(err) {
	case api.CodeInvalidRequest, api.CodeProcessNotFound, api.CodeSandboxNotFound, api.CodeSandboxFailed:
		return true
	}
	return false
}
