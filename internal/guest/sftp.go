package guest

import (
	"errors"
	"io"
	"os"

	"github.com/pkg/sftp"
)

// ServeSFTP is protocol.SFTPArgument: a command like any other, with its user's rights and folder.
func ServeSFTP() error {
	server, err := sftp.NewServer(struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout})
	if err == nil {
		err = server.Serve()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
