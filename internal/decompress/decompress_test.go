package decompress_test

import (
	"bytes"
	"io"
	"os/exec"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/kilnvm/kiln/internal/decompress"
	"github.com/kilnvm/kiln/test/testenv"
)

var text = bytes.Repeat([]byte("some text "), 1000)

func xz(t *testing.T, args ...string) []byte {
	cmd := exec.Command(testenv.Program(t, "xz"), args...)
	cmd.Stdin = bytes.NewReader(text)
	packed, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	return packed
}

func unpack(packed []byte) ([]byte, error) {
	r, err := decompress.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

func TestAStreamIsReadWholeOrFails(t *testing.T) {
	var gzipped bytes.Buffer
	w := gzip.NewWriter(&gzipped)
	_, _ = w.Write(text)
	_ = w.Close()
	for name, packed := range map[string][]byte{
		"gzip":                   gzipped.Bytes(),
		"zstd":                   zstd.EncodeTo(nil, text),
		"zstd after a skip":      zstd.EncodeTo([]byte("\x50\x2a\x4d\x18\x00\x00\x00\x00"), text),
		"xz":                     xz(t, "-0"),
		"xz, as Linux is packed": xz(t, "--check=crc32", "--x86", "--lzma2=dict=128MiB,mf=hc3"),
	} {
		if got, err := unpack(packed); err != nil || !bytes.Equal(got, text) {
			t.Errorf("%s: got %d bytes, %v", name, len(got), err)
		}
		if _, err := unpack(packed[:len(packed)/2]); err == nil {
			t.Errorf("%s: half a stream was read without an error", name)
		}
	}
	if got, err := unpack(text); err != nil || !bytes.Equal(got, text) {
		t.Errorf("plain: got %d bytes, %v", len(got), err)
	}
}

func TestAStreamCannotAskForMuchMemory(t *testing.T) {
	for name, packed := range map[string][]byte{
		"xz":   xz(t, "--lzma2=dict=192MiB,mf=hc3"),
		"zstd": []byte("\x28\xb5\x2f\xfd\x00\x90\x01\x00\x00"), // an empty frame with a window of 256 MiB
	} {
		if _, err := unpack(packed); !decompress.OverLimit(err) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
