package main

import (
	"errors"

	"github.com/kilnvm/kiln/api"
)

// retentionFlag is a time, or one of two words. It refuses 0, which could mean either, or at once.
type retentionFlag struct{ to *int64 }

func (retentionFlag) Type() string   { return "duration|forever|inherit" }
func (retentionFlag) String() string { return "" }

func (f retentionFlag) Set(text string) error {
	switch text {
	case "forever":
		*f.to = api.KeepForever
	case "inherit":
		*f.to = 0
	default:
		if err := secondsFlag(f).Set(text); err != nil || *f.to == 0 {
			return errors.New("write a time of up to ten years, such as 12h or 30d, or forever, or inherit")
		}
	}
	return nil
}
