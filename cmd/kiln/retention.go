package main

import (
	"fmt"

	"github.com/kilnvm/kiln/api"
)

// retentionFlag is a time, or one of two words. It refuses 0, which could mean either, or at once.
func retentionFlag(to *int64) parsedFlag {
	return inheritedFlag(to, "forever", api.KeepForever, "12h or 30d")
}

// inheritedFlag is a time above zero, a word that stands for off, or inherit.
func inheritedFlag(to *int64, word string, off int64, examples string) parsedFlag {
	return parsedFlag{"duration|" + word + "|inherit", func(text string) error {
		switch text {
		case word:
			*to = off
		case "inherit":
			*to = 0
		default:
			if err := secondsFlag(to).Set(text); err != nil || *to == 0 {
				return fmt.Errorf("write a time of up to ten years, such as %s, or %s, or inherit", examples, word)
			}
		}
		return nil
	}}
}
