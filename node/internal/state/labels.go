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
		if !isLabelKey(key) || len(value) > maxLabelText {
			return api.Errorf(api.CodeInvalidRequest, "label %.40q: a key has 1 to %d bytes and no =, and a value up to %d", key, maxLabelKey, maxLabelText)
		}
	}
	return nil
}

// CheckLabelKeys refuses those that no label can have.
func CheckLabelKeys(keys []string) error {
	for _, key := range keys {
		if !isLabelKey(key) {
			return api.Errorf(api.CodeInvalidRequest, "%.40q is not a label's key, which has 1 to %d bytes and no =", key, maxLabelKey)
		}
	}
	return nil
}

func isLabelKey(key string) bool {
	return key != "" && !strings.Contains(key, "=") && len(key) <= maxLabelKey
}

// countedLabels returns labels as the usage keeps them.
func countedLabels(labels map[string]string) map[string]string {
	labels = maps.Clone(labels)
	for key, value := range labels {
		labels[key] = strings.ToValidUTF8(value[:min(len(value), maxCountedText)], "")
	}
	return labels
}
