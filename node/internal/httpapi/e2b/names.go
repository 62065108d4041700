package e2b

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// A template's id is its name. A build's id is a UUID, which an SDK needs before the
// build begins; the build then carries it as a tag.

// defaultTag is the SDKs' word for api.DefaultTag.
const defaultTag = "default"

var uuidPattern = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// toRef turns [NAMESPACE/]NAME[:TAG] into NAME[:TAG]. A tenant is its own namespace.
func toRef(ref string) string {
	ref = strings.ToLower(ref[strings.LastIndex(ref, "/")+1:])
	if name, tag, tagged := strings.Cut(ref, ":"); tagged {
		return name + ":" + toTag(tag)
	}
	return ref
}

func splitRef(ref string) (name, tag string) {
	name, tag, _ = strings.Cut(ref, ":")
	return name, tag
}

func toTag(tag string) string {
	if tag = strings.ToLower(tag); tag == defaultTag {
		return api.DefaultTag
	}
	return tag
}

// shownTags leaves out a build's id.
func shownTags(tags []string) []string {
	shown := []string{}
	for _, tag := range tags {
		if tag == api.DefaultTag {
			shown = append(shown, defaultTag)
		} else if !uuidPattern.MatchString(tag) {
			shown = append(shown, tag)
		}
	}
	return shown
}

// buildUUID makes one up for a build that no SDK asked for.
func buildUUID(t api.Template) string {
	if i := slices.IndexFunc(t.Tags, uuidPattern.MatchString); i >= 0 {
		return t.Tags[i]
	}
	b := sha256.Sum256([]byte(t.BuildID))
	b[6], b[8] = b[6]&0x0f|0x80, b[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:16])
}
