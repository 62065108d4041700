package chunkstore

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// A pack is packMagic, a sealed index, and frames. A frame is frameChunks chunks
// (the last may have fewer), compressed and sealed together: single chunks would
// compress badly, and a whole pack could not be read in part.
const (
	packMagic   = "kiln pack 1\n"
	frameChunks = 64
	packChunks  = 8192
	// maxFrame allows for the growth of a frame that does not compress.
	maxFrame = frameChunks*chunkSize + 1024
	maxIndex = 1 << 20
)

// parallel is how many packs an upload or download has in flight, and lookups how
// many small requests.
const (
	parallel = 4
	lookups  = 8
)

// Only wrong options could fail these.
var (
	compressor, _ = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
		zstd.WithWindowSize(frameChunks*chunkSize))
	decompressor, _ = zstd.NewReader(nil, zstd.WithDecoderMaxMemory(store.MaxSize))
)

func appendNumbers(dst []byte, values ...uint64) []byte {
	for _, value := range values {
		dst = binary.AppendUvarint(dst, value)
	}
	return dst
}

// numbers reads what appendNumbers wrote.
type numbers struct {
	rest   []byte
	failed bool
}

// below returns the next number, or fails if it is not below limit.
func (r *numbers) below(limit uint64) uint64 {
	value, n := binary.Uvarint(r.rest)
	if n <= 0 || value >= limit {
		r.failed = true
		return 0
	}
	r.rest = r.rest[n:]
	return value
}

func frameLabel(frame int) []byte { return []byte(packMagic + strconv.Itoa(frame)) }

// encodePack seals compressed frames, whose chunks have the given names.
func encodePack(object string, key *keyring.Key, names []chunkName, frames [][]byte) []byte {
	overhead := len(key.Seal(nil, object, nil, nil))
	index, size := appendNumbers(nil, uint64(len(names))), 0
	for _, frame := range frames {
		index = appendNumbers(index, uint64(len(frame)+overhead))
		size += len(frame) + overhead
	}
	for _, name := range names {
		index = append(index, name[:]...)
	}
	data := append(make([]byte, 0, indexStart+len(index)+overhead+size), packMagic...)
	data = binary.BigEndian.AppendUint32(data, uint32(len(index)+overhead))
	data = key.Seal(data, object, []byte(packMagic), index)
	for i, frame := range frames {
		data = key.Seal(data, object, frameLabel(i), frame)
	}
	return data
}

// indexStart is the offset of a pack's index, which follows its length.
const indexStart = len(packMagic) + 4

// packName includes the number of chunks, from which a reader knows how much to
// fetch to get the index in one request.
func packName(attempt string, serial, chunks int) string {
	return fmt.Sprintf("%s.%d-%d", attempt, serial, chunks)
}

func indexBound(name string) int64 {
	chunks, _ := strconv.ParseUint(name[strings.LastIndexByte(name, '-')+1:], 10, 16)
	return min(maxIndex, 128+int64(chunks)*(nameSize+1))
}

// A pack is the index of a stored pack.
type pack struct {
	object string
	key    *keyring.Key
	names  []chunkName
	// offsets has the start of each frame, and the end of the last.
	offsets []int64
}

func (cs *Store) openPack(ctx context.Context, tenant, name string, key *keyring.Key) (*pack, error) {
	p := &pack{object: objectKey(tenant, dataFolder, name), key: key}
	if !store.ValidName(name) {
		return nil, damaged(strconv.Quote(p.object), errors.New("that is not a pack's name"))
	}
	data, err := cs.store.GetRange(ctx, p.object, 0, indexBound(name))
	if err != nil {
		return nil, needed(p.object, err)
	}
	if err := p.decodeIndex(data); err != nil {
		return nil, damaged(p.object, err)
	}
	return p, nil
}

func (p *pack) decodeIndex(data []byte) error {
	if len(data) < indexStart || !bytes.HasPrefix(data, []byte(packMagic)) {
		return errors.New("it does not start as a pack does")
	}
	end := int64(indexStart) + int64(binary.BigEndian.Uint32(data[len(packMagic):]))
	if end > int64(len(data)) {
		return errors.New("its index is cut short")
	}
	index, err := p.key.Open(p.object, []byte(packMagic), data[indexStart:end])
	if err != nil {
		return err
	}
	r := numbers{rest: index}
	chunks := int(r.below(packChunks + 1))
	p.offsets = []int64{end}
	for range (chunks + frameChunks - 1) / frameChunks {
		end += int64(r.below(maxFrame))
		p.offsets = append(p.offsets, end)
	}
	if r.failed || len(r.rest) != chunks*nameSize {
		return errors.New("its index is malformed")
	}
	p.names = make([]chunkName, chunks)
	for i := range p.names {
		p.names[i] = chunkName(r.rest[i*nameSize:])
	}
	return nil
}

// decodeFrame returns a frame's chunks, in buffer if they fit.
func (p *pack) decodeFrame(frame int, sealed, buffer []byte) ([]byte, error) {
	compressed, err := p.key.Open(p.object, frameLabel(frame), sealed)
	if err != nil {
		return nil, damaged(p.object, err)
	}
	chunks, err := decompressor.DecodeAll(compressed, buffer[:0])
	if err != nil {
		return nil, damaged(p.object, err)
	}
	if len(chunks) != min(frameChunks, len(p.names)-frame*frameChunks)*chunkSize {
		return nil, damaged(p.object, errors.New("a frame has the wrong size"))
	}
	return chunks, nil
}
