// Package fault holds the kinds of error that package rootfs exports, so that
// the packages below it can return them.
package fault

import (
	"errors"
	"fmt"
)

// The kinds. Package rootfs says what each means.
var (
	ErrNotFound     = errors.New("image not found")
	ErrUnauthorized = errors.New("access to the image denied")
	ErrInvalid      = errors.New("invalid image")
	ErrTooLarge     = errors.New("image too large")
)

// New formats an error that matches kind without repeating kind's text.
func New(kind error, format string, args ...any) error {
	return &kinded{fmt.Errorf(format, args...), kind}
}

// Invalid is New with ErrInvalid.
func Invalid(format string, args ...any) error { return New(ErrInvalid, format, args...) }

// TooLarge is New with ErrTooLarge.
func TooLarge(format string, args ...any) error { return New(ErrTooLarge, format, args...) }

// Known reports whether err already has a kind.
func Known(err error) bool {
	var k *kinded
	return errors.As(err, &k)
}

type kinded struct {
	error
	kind error
}

func (k *kinded) Unwrap() []error { return []error{k.error, k.kind} }
