package source

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"

	"github.com/docker/go-units"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/internal/decompress"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

func tooLarge(subject string, limit int64) error {
	return fault.TooLarge("%s larger than the limit of %s", subject, units.BytesSize(float64(limit)))
}

func describe(typ types.MediaType, blob []byte) v1.Descriptor {
	sum := sha256.Sum256(blob)
	return v1.Descriptor{MediaType: typ, Size: int64(len(blob)), Digest: v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum[:])}}
}

// checkDescriptor makes sure that d's digest is safe to put in a path or URL.
func checkDescriptor(d v1.Descriptor) error {
	if _, err := v1.NewHash(d.Digest.String()); err != nil || d.Size < 0 {
		return fault.Invalid("a descriptor has no valid digest and size")
	}
	return nil
}

// Verify returns a reader that fails, in place of ending, unless r held the
// bytes that digest names. A size of -1 is unknown.
func Verify(ctx context.Context, r io.Reader, digest v1.Hash, size int64) (io.Reader, error) {
	h, err := v1.Hasher(digest.Algorithm)
	if err != nil {
		return nil, fault.Invalid("unsupported digest %.100q", digest.String())
	}
	return &verifier{ctx: ctx, r: r, hash: h, digest: digest, size: size}, nil
}

type verifier struct {
	ctx        context.Context
	r          io.Reader
	hash       hash.Hash
	digest     v1.Hash
	size, read int64
}

func (v *verifier) Read(p []byte) (int, error) {
	if err := v.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := v.r.Read(p)
	v.hash.Write(p[:n])
	v.read += int64(n)
	switch {
	case v.size >= 0 && v.read > v.size:
		return 0, fault.Invalid("blob %s is longer than its stated %d bytes", v.digest, v.size)
	case !errors.Is(err, io.EOF):
		return n, err
	case v.read < v.size:
		return n, fault.Invalid("blob %s is truncated: it has %d of %d bytes", v.digest, v.read, v.size)
	}
	if got := hex.EncodeToString(v.hash.Sum(nil)); got != v.digest.Hex {
		return n, fault.Invalid("wrong digest: expected %s, got %s:%s; the image is damaged or was altered", v.digest, v.digest.Algorithm, got)
	}
	return n, io.EOF
}

type readCloser struct {
	io.Reader
	io.Closer
}

func openBlob(ctx context.Context, store Store, d v1.Descriptor) (io.ReadCloser, error) {
	if err := checkDescriptor(d); err != nil {
		return nil, err
	}
	rc, err := store.Open(ctx, d)
	if err != nil {
		return nil, err
	}
	r, err := Verify(ctx, rc, d.Digest, d.Size)
	if err != nil {
		_ = rc.Close()
		return nil, err
	}
	return readCloser{r, rc}, nil
}

// ReadLayer gives use the uncompressed stream of layer i. The stream ends
// cleanly only if both the stored and the uncompressed digest are right.
// Progress hears of stored bytes, from another goroutine.
func (im *Image) ReadLayer(ctx context.Context, i int, progress func(bytes int), use func(io.Reader) error) error {
	d := im.Layers[i]
	blob, err := openBlob(ctx, im.Store, d)
	if err != nil {
		return err
	}
	defer blob.Close()
	stored := bufio.NewReaderSize(io.TeeReader(blob, Counter(progress)), 256<<10)

	// Decompression runs beside hashing and use.
	pr, pw := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = pw.CloseWithError(inflate(pw, stored))
	}()
	defer func() {
		_ = pr.Close()
		<-done
	}()
	plain, err := Verify(ctx, pr, im.Config.RootFS.DiffIDs[i], -1)
	if err != nil {
		return err
	}
	err = use(bufio.NewReaderSize(plain, 256<<10))
	if errors.Is(err, fault.ErrInvalid) {
		// Damage shows first as a confused decoder. The digest says it better.
		_ = pr.Close()
		<-done
		if _, damage := io.Copy(io.Discard, blob); errors.Is(damage, fault.ErrInvalid) {
			return damage
		}
	}
	return err
}

func inflate(w io.Writer, stored *bufio.Reader) error {
	r, err := decompress.NewReader(stored)
	if err != nil {
		return err
	}
	defer r.Close()
	if _, err := io.CopyBuffer(w, struct{ io.Reader }{r}, make([]byte, 256<<10)); err != nil {
		return err
	}
	// A decoder may stop short of the end, where the digest is checked.
	_, err = io.Copy(io.Discard, stored)
	return err
}

// Counter is a writer that only reports how much it is given.
type Counter func(bytes int)

func (c Counter) Write(p []byte) (int, error) {
	c(len(p))
	return len(p), nil
}
