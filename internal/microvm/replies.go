package microvm

import (
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// A guest may be hostile, and two bytes of its reply can stand for a whole struct. So a
// reply is bounded both as it is sent and as it would be held.
const (
	maxMessage = 16 << 20
	// maxError is smaller, since an error's JSON is decoded where it cannot be weighed.
	maxError = 256 << 10
	// maxWeight has room for the longest listing that an honest agent sends.
	maxWeight = 64 << 20

	// What one field is taken to cost, beside its own bytes.
	messageWeight, entryWeight, scalarWeight = 384, 64, 32
)

var (
	errHeavy = errors.New("the message has too many parts")
	errLong  = errors.New("the message is too long")
)

// newClient makes a client of one of the agent's services.
func newClient[T any](service func(connect.HTTPClient, string, ...connect.ClientOption) T, via connect.HTTPClient) T {
	return service(boundedReplies{via}, AgentURL, connect.WithCodec(weighingCodec{}), connect.WithAcceptCompression("gzip", nil, nil))
}

// weighingCodec is binary protobuf that refuses what weighs more than maxWeight.
type weighingCodec struct{}

func (weighingCodec) Name() string { return "proto" }

func (weighingCodec) Marshal(message any) ([]byte, error) {
	return proto.Marshal(message.(proto.Message))
}

func (weighingCodec) Unmarshal(data []byte, into any) error {
	message := into.(proto.Message)
	if decodedSize(data, message.ProtoReflect().Descriptor()) > maxWeight {
		return errHeavy
	}
	return proto.Unmarshal(data, message)
}

// decodedSize stops at what is malformed, as decoding will. No message of the agent's holds
// itself, so the schema bounds the depth.
func decodedSize(data []byte, schema protoreflect.MessageDescriptor) (weight int) {
	for len(data) > 0 {
		number, kind, tag := protowire.ConsumeTag(data)
		if tag < 0 {
			break
		}
		size := protowire.ConsumeFieldValue(number, kind, data[tag:])
		if size < 0 {
			break
		}
		switch field := schema.Fields().ByNumber(number); {
		case field == nil || field.Message() == nil || kind != protowire.BytesType:
			weight += scalarWeight
		case field.IsMap():
			weight += entryWeight
		default:
			inner, _ := protowire.ConsumeBytes(data[tag:])
			weight += messageWeight + decodedSize(inner, field.Message())
		}
		data = data[tag+size:]
	}
	return weight
}

// boundedReplies holds a message to maxMessage, and an error or a stream's end to maxError.
// Connect's own limit would not do: it reads all of a message before refusing it, and a
// guest's may have no end.
type boundedReplies struct{ connect.HTTPClient }

func (c boundedReplies) Do(request *http.Request) (*http.Response, error) {
	response, err := c.HTTPClient.Do(request)
	switch {
	case err != nil:
	case response.StatusCode != http.StatusOK:
		response.Body = http.MaxBytesReader(nil, response.Body, maxError)
	case strings.HasPrefix(request.Header.Get("Content-Type"), "application/connect+"):
		response.Body = &envelopes{ReadCloser: response.Body}
	default:
		response.Body = http.MaxBytesReader(nil, response.Body, maxMessage)
	}
	return response, err
}

// envelopes follows the framing of a stream, in which only the end has a flag set.
type envelopes struct {
	io.ReadCloser
	head []byte // of the next envelope: its flags, and four bytes of length
	left int    // of the present one
	err  error
}

func (e *envelopes) Read(p []byte) (int, error) {
	if e.err != nil {
		return 0, e.err
	}
	n, err := e.ReadCloser.Read(p)
	for data := p[:n]; len(data) > 0; {
		if e.left > 0 {
			skipped := min(e.left, len(data))
			e.left, data = e.left-skipped, data[skipped:]
			continue
		}
		if e.head, data = append(e.head, data[0]), data[1:]; len(e.head) == 5 {
			e.left = int(binary.BigEndian.Uint32(e.head[1:]))
			if e.left > maxMessage || e.head[0] != 0 && e.left > maxError {
				e.err = errLong
				return 0, e.err
			}
			e.head = e.head[:0]
		}
	}
	return n, err
}
