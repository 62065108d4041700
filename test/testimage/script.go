package testimage

import (
	"archive/tar"
	"bytes"
	"strings"
)

// Script makes a tar archive with an entry for each line "TYPE NAME [TARGET]", where
// TYPE is a tar type flag. A fuzzer can change such a text freely, whereas nearly every
// change to an archive fails its checksum. Lines that tar cannot hold are left out.
func Script(text string) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for line := range strings.SplitSeq(text, "\n") {
		flag, rest, _ := strings.Cut(line, " ")
		name, target, _ := strings.Cut(rest, " ")
		if flag == "" {
			continue
		}
		h := &tar.Header{Typeflag: flag[0], Name: name, Linkname: target, Mode: 0o4755}
		if h.Typeflag == tar.TypeReg {
			h.Size = int64(len(line))
		}
		if w.WriteHeader(h) == nil {
			_, _ = w.Write([]byte(line)[:h.Size])
		}
	}
	_ = w.Close()
	return archive.Bytes()
}
