// Package guestv1connect has the generated client and handler of Kiln's own calls to a guest.
package guestv1connect
