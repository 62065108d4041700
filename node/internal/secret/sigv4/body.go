package sigv4

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
)

const (
	// Room is how many bytes of bodies a node holds at once.
	Room = 512 << 20
	// maxBody is above what a model's API takes. S3's clients give the hash, and so have no limit.
	maxBody   = 32 << 20
	chunkSize = 16 << 10
)

// Take grants some bytes of Room, or none.
type Take func(bytes int64) (release func(), ok bool)

// A heldBody is one that has been read whole. It has at least one chunk until it is read again.
type heldBody struct {
	mu       sync.Mutex // the transport may still read when the handler closes
	chunks   net.Buffers
	releases []func()
}

func hold(from io.Reader, take Take) (_ *heldBody, err error) {
	b := &heldBody{}
	defer func() {
		if err != nil {
			_ = b.Close()
		}
	}()
	for size := 0; ; {
		release, ok := take(chunkSize)
		if !ok {
			return nil, &Refusal{http.StatusTooManyRequests, "the node holds too many of the tenant's requests to sign them; let some end first"}
		}
		b.releases = append(b.releases, release)
		chunk, err := io.ReadAll(io.LimitReader(from, chunkSize))
		switch b.chunks, size = append(b.chunks, chunk), size+len(chunk); {
		case err != nil:
			return nil, err
		case size > maxBody:
			return nil, &Refusal{http.StatusRequestEntityTooLarge, fmt.Sprintf("the node signs a body of up to %d MiB, unless its hash is in %s", maxBody>>20, hashHeader)}
		case len(chunk) < chunkSize:
			return b, nil
		}
	}
}

// Read gives the room back with the last byte, since the answer may be a long stream.
func (b *heldBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	n, err := b.chunks.Read(p)
	b.mu.Unlock()
	if err != nil {
		_ = b.Close()
	}
	return n, err
}

func (b *heldBody) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, release := range b.releases {
		release()
	}
	b.chunks, b.releases = nil, nil
	return nil
}
