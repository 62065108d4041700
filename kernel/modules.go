package kernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// A moduleSet picks modules from a kernel's package.
type moduleSet struct {
	builtin []byte            // the file modules.builtin
	packed  map[string][]byte // those not yet picked, by name
	dir     string
	files   []string // in dir, in the order of loading
}

// add unpacks modules, each after those that it depends on. If Debian's configuration has
// drifted, it is better to say so here than in a failed boot.
func (s *moduleSet) add(names ...string) error {
	for _, name := range names {
		file := name + ".ko"
		if slices.Contains(s.files, file) || bytes.Contains(s.builtin, []byte("/"+file+"\n")) {
			continue
		}
		content, ok := s.packed[name]
		if !ok {
			return fmt.Errorf("the module %s is missing", name)
		}
		delete(s.packed, name)
		if err := unpack(filepath.Join(s.dir, file), bytes.NewReader(content)); err != nil {
			return err
		}
		depends, err := moduleDepends(filepath.Join(s.dir, file))
		if err == nil {
			err = s.add(depends...)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		s.files = append(s.files, file)
	}
	return nil
}

func moduleDepends(path string) ([]string, error) {
	f, err := elf.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	section := f.Section(".modinfo")
	if section == nil {
		return nil, errors.New("no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return nil, err
	}
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok && list != "" {
			return strings.Split(list, ","), nil
		}
	}
	return nil, nil
}
