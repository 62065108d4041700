package envd

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	metadataHeader = "x-metadata-"
	metadataXattr  = "user.e2b."

	maxMetadataSize = 4096
	maxXattrName    = 255
)

func parseMetadata(header http.Header) (map[string]string, error) {
	metadata, size := map[string]string{}, 0
	for name, values := range header {
		key, ok := strings.CutPrefix(strings.ToLower(name), metadataHeader)
		if !ok {
			continue
		}
		if key == "" || len(metadataXattr+key) > maxXattrName {
			return nil, refuse("a metadata key must have 1 to %d characters", maxXattrName-len(metadataXattr))
		}
		if strings.ContainsFunc(key+values[0], func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, refuse("metadata %q must be printable ASCII", key)
		}
		metadata[key] = values[0]
		size += len(metadataXattr) + len(key) + len(values[0])
	}
	if size > maxMetadataSize {
		return nil, refuse("the metadata takes %d bytes, and the limit is %d", size, maxMetadataSize)
	}
	return metadata, nil
}

func metadataKeys(path string) (keys []string) {
	size, err := unix.Listxattr(path, nil)
	if err != nil || size == 0 {
		return nil
	}
	names := make([]byte, size)
	if size, err = unix.Listxattr(path, names); err != nil {
		return nil
	}
	for name := range strings.SplitSeq(string(names[:size]), "\x00") {
		if key, ok := strings.CutPrefix(name, metadataXattr); ok {
			keys = append(keys, key)
		}
	}
	return keys
}

func readMetadata(path string) map[string]string {
	keys := metadataKeys(path)
	if keys == nil {
		return nil
	}
	metadata, value := map[string]string{}, make([]byte, maxMetadataSize)
	for _, key := range keys {
		if n, err := unix.Getxattr(path, metadataXattr+key, value); err == nil {
			metadata[text(key)] = text(string(value[:n]))
		}
	}
	return metadata
}

func replaceMetadata(path string, metadata map[string]string) error {
	for _, key := range metadataKeys(path) {
		if err := unix.Removexattr(path, metadataXattr+key); err != nil && !errors.Is(err, unix.ENODATA) {
			return fmt.Errorf("clear the metadata of %s: %w", path, err)
		}
	}
	for key, value := range metadata {
		if err := unix.Setxattr(path, metadataXattr+key, []byte(value), 0); err != nil {
			return fmt.Errorf("store metadata %q of %s: %w", key, path, err)
		}
	}
	return nil
}
