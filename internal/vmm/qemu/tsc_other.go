//go:build !amd64

package qemu

import "errors"

func tscKHz() (int64, error) {
	return 0, errors.New("the QEMU driver runs only on x86-64 hosts")
}
