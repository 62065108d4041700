// Package guestv1 has the generated messages of Kiln's own calls to a guest.
package guestv1
