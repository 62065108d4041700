package microvm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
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
	for end, want := range map[int]error{0: nil, maxError: nil, maxError + 1: errLongText} {
		stream := slices.Concat(envelope(0, 0), envelope(0, maxError+1), envelope(2, end))
		for _, r := range []io.Reader{bytes.NewReader(stream), iotest.OneByteReader(bytes.NewReader(stream))} {
			if got, err := io.ReadAll(&envelopes{ReadCloser: io.NopCloser(r)}); !errors.Is(err, want) || err == nil && !bytes.Equal(got, stream) {
				t.Errorf("an end of %d bytes: got another stream or the error %v, want %v", end, err, want)
			}
		}
	}
}
