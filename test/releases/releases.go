// Package releases holds what each release stored, read and served, for the tests that hold
// later ones to it. A release's folder never changes, and its keys open nothing else.
package releases

import "embed"

// Files has a folder for each release, by its number.
//
//go:embed all:[0-9]*
var Files embed.FS
