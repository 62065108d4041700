package state

import (
	"maps"
	"strings"

	"github.com/kilnvm/kiln/api"
)

const (
	maxLabels                 = 64
	maxLabelKey, maxLabelText = 128, 1024
	// maxCountedText bounds a value in the usage, which repeats it every minute.
	maxCountedText = 256
)

// CheckLabels refuses those that a sandbox or a build cannot have.
func CheckLabels(labels map[string]string) error {
	if len(labels) > maxLabels {
		return api.Errorf(api.CodeInvalidRequest, "there can be at most %d labels", maxLabels)
	}
	for key, value := range labels {
		if key == "" || strings.Contains(key, "=") || len(key) > maxLabelKey || len(value) > maxLabelText {
			return api.Errorf(api.CodeInvalidRequest, "label %.40q: a key has 1 to %d bytes and no =, and a value up to %d", key, maxLabelKey, maxLabelText)
		}
	}
	return nil
}

// countedLabels returns labels as the usage keeps them.
func countedLabels(labels map[string]string) map[string]string {
	labels = maps.Clone(labels)
	for key, value := range labels {
		labels[key] = strings.ToValidUTF8(value[:min(len(value), maxCountedText)], "")
	}
	return labels
}
