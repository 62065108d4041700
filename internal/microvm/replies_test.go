package microvm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
)

func TestOnlyHeavyMessagesAreRefused(t *testing.T) {
	file := &filesystem.EntryInfo{
		Name: "n", Type: filesystem.FileType_FILE_TYPE_FILE, Path: "p", Size: 1, Mode: 1, Permissions: "r", Owner: "o", Group: "g",
		ModifiedTime: timestamppb.Now(), SymlinkTarget: new("t"), IsSymlink: true, Metadata: map[string]string{"a": "b", "c": "d"},
	}
	arguments := func(count int) *guestv1.Process { return &guestv1.Process{Argv: make([]string, count)} }
	for name, test := range map[string]struct {
		message proto.Message
		want    error
	}{
		"the longest listing":   {&filesystem.ListDirResponse{Entries: slices.Repeat([]*filesystem.EntryInfo{file}, 50_000)}, nil},
		"a long command":        {arguments(200_000), nil},
		"empty files":           {&filesystem.ListDirResponse{Entries: slices.Repeat([]*filesystem.EntryInfo{{}}, 200_000)}, errHeavy},
		"empty processes":       {&guestv1.ListResponse{Processes: slices.Repeat([]*guestv1.Process{{}}, 200_000)}, errHeavy},
		"arguments in an event": {&guestv1.Event{Event: &guestv1.Event_Process{Process: arguments(2_200_000)}}, errHeavy},
	} {
		data, err := weighingCodec{}.Marshal(test.message)
		if err != nil {
			t.Fatal(err)
		}
		got := test.message.ProtoReflect().New().Interface()
		if err := (weighingCodec{}).Unmarshal(data, got); !errors.Is(err, test.want) || err == nil && !proto.Equal(got, test.message) {
			t.Errorf("%s: got another message or the error %v, want %v", name, err, test.want)
		}
	}
}

func TestOnlyAStreamsEndMustBeShort(t *testing.T) {
	envelope := func(flags byte, size int) []byte {
		return append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(size)), strings.Repeat("\xff", size)...)
	}
	for end, want := range map[int]error{0: nil, maxError: nil, maxError + 1: errLong} {
		stream := slices.Concat(envelope(0, 0), envelope(0, maxError+1), envelope(2, end))
		for _, r := range []io.Reader{bytes.NewReader(stream), iotest.OneByteReader(bytes.NewReader(stream))} {
			if got, err := io.ReadAll(&envelopes{ReadCloser: io.NopCloser(r)}); !errors.Is(err, want) || err == nil && !bytes.Equal(got, stream) {
				t.Errorf("an end of %d bytes: got another stream or the error %v, want %v", end, err, want)
			}
		}
	}
}

type endlessReply struct {
	status int
	body   *countedZeros
	first  string
}

func (r endlessReply) Do(request *http.Request) (*http.Response, error) {
	_, _ = io.Copy(io.Discard, request.Body)
	return &http.Response{
		StatusCode: r.status, Header: http.Header{"Content-Type": request.Header["Content-Type"]},
		Body: io.NopCloser(io.MultiReader(strings.NewReader(r.first), r.body)),
	}, nil
}

// countedZeros gives up once it is plain that its reader would not.
type countedZeros struct{ read int }

func (z *countedZeros) Read(p []byte) (int, error) {
	if z.read > 4*maxMessage {
		return 0, io.ErrUnexpectedEOF
	}
	clear(p)
	z.read += len(p)
	return len(p), nil
}

func TestNoReplyIsReadWithoutEnd(t *testing.T) {
	calls := map[string]func(guestv1connect.ExecClient) error{
		"one answer": func(c guestv1connect.ExecClient) error {
			_, err := c.List(t.Context(), connect.NewRequest(&guestv1.ListRequest{}))
			return err
		},
		"a stream": func(c guestv1connect.ExecClient) error {
			stream, err := c.Start(t.Context(), connect.NewRequest(&guestv1.StartRequest{}))
			if err != nil {
				return err
			}
			defer stream.Close()
			stream.Receive()
			return stream.Err()
		},
	}
	for name, call := range calls {
		for _, status := range []int{http.StatusOK, http.StatusBadRequest} {
			for _, first := range []string{"\x00\xff\xff\xff\xff", "\x02\xff\xff\xff\xff"} {
				reply := endlessReply{status, &countedZeros{}, first}
				if err := call(newClient(guestv1connect.NewExecClient, reply)); err == nil || reply.body.read > maxMessage+1 {
					t.Errorf("%s, status %d, from %q: read %d bytes, and got the error %v", name, status, first, reply.body.read, err)
				}
			}
		}
	}
}
