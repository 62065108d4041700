package main

import (
	"errors"

	"github.com/kilnvm/kiln/api"
)

// retentionFlag is a time, or one of two words. It refuses 0, which could mean either, or at once.
func retentionFlag(to *int64) parsedFlag {
	return parsedFlag{"duration|forever|inherit", func(text string) error {
		switch text {
		case "forever":
			*to = api.KeepForever
		case "inherit":
			*to = 0
		default:
			if err := secondsFlag(to).Set(text); err != nil || *to == 0 {
				return errors.New("write a time of up to ten years, such as 12h or 30d, or forever, or inherit")
			}
		}
		return nil
	}}
}
