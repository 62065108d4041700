package mcptools

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"
)

// maxPart is how much of a file one call reads.
const maxPart = 32 << 10

type inFile struct {
	inSandbox
	Path string `json:"path" jsonschema:"Absolute, or from the folder that commands start in."`
}

type content struct {
	Text   string `json:"content"`
	Base64 bool   `json:"base64,omitempty" jsonschema:"The content is in base64, as bytes that are not text must be."`
}

type part struct {
	content
	NextOffset int64 `json:"next_offset,omitempty" jsonschema:"Where the rest starts, if there is more."`
}

func (t tools) read(ctx context.Context, in struct {
	inFile
	Offset int64 `json:"offset,omitempty" jsonschema:"In bytes."`
}) (part, error) {
	if in.Offset < 0 {
		return part{}, errors.New("an offset cannot be negative")
	}
	file, err := t.node.ReadFile(ctx, in.ID, in.Path)
	if err != nil {
		return part{}, err
	}
	defer file.Close()
	if _, err := io.CopyN(io.Discard, file, in.Offset); err != nil {
		return part{}, fmt.Errorf("the file does not reach the offset %d: %w", in.Offset, err)
	}
	data, err := io.ReadAll(io.LimitReader(file, maxPart+1))
	return partOf(data, in.Offset), err
}

// partOf cuts data, which starts at offset, to a part that splits no character.
func partOf(data []byte, offset int64) (p part) {
	if len(data) > maxPart {
		end := maxPart
		for end > maxPart-utf8.UTFMax && !utf8.RuneStart(data[end]) {
			end--
		}
		data, p.NextOffset = data[:end], offset+int64(end)
	}
	if p.Text, p.Base64 = string(data), !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0; p.Base64 {
		p.Text = base64.StdEncoding.EncodeToString(data)
	}
	return p
}

type written struct {
	Bytes int `json:"bytes_written"`
}

func (t tools) write(ctx context.Context, in struct {
	inFile
	content
}) (_ written, err error) {
	data := []byte(in.Text)
	if in.Base64 {
		if data, err = base64.StdEncoding.DecodeString(in.Text); err != nil {
			return written{}, fmt.Errorf("the content is not base64: %w", err)
		}
	}
	return written{len(data)}, t.node.WriteFile(ctx, in.ID, in.Path, bytes.NewReader(data))
}
