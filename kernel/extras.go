package kernel

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// Extras are what only some guests have in their initramfs.
type Extras struct {
	// Systemd has the guest start its image's, if that has one.
	Systemd bool
	// Tools are files of the host's, with which the agent grows a disk that it cannot while it is mounted.
	Tools []string
}

// Append adds them to an initramfs that WriteInitramfs has written. A kernel reads any number of
// archives in a row.
func (e Extras) Append(w io.Writer) error {
	if len(e.Tools) > 0 {
		c := &cpioWriter{w: bufio.NewWriter(w)}
		c.header(cpioEntry{name: protocol.ToolsDir, mode: unix.S_IFDIR | 0o755})
		for _, tool := range e.Tools {
			if err := c.file(protocol.ToolsDir+"/"+filepath.Base(tool), 0o755, tool); err != nil {
				return err
			}
		}
		c.header(cpioEntry{name: "TRAILER!!!"})
		if err := c.w.Flush(); err != nil {
			return err
		}
	}
	if e.Systemd {
		return AskForSystemd(w)
	}
	return nil
}

// ExtrasOf reads Systemd from an initramfs.
func ExtrasOf(initramfs string) (Extras, error) {
	var asking bytes.Buffer
	content, err := os.ReadFile(initramfs)
	if err == nil {
		err = AskForSystemd(&asking)
	}
	return Extras{Systemd: bytes.HasSuffix(content, asking.Bytes())}, err
}
