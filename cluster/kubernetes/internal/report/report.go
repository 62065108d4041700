// Package report tells users what became of their resources, by conditions and events.
package report

import (
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/events"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"

	"github.com/kilnvm/kiln/api"
)

// A Problem is an error that a condition has a reason for.
type Problem struct {
	Reason, Message string
}

func (p *Problem) Error() string { return p.Message }

// Problemf makes a Problem.
func Problemf(reason, format string, args ...any) error {
	return &Problem{reason, fmt.Sprintf(format, args...)}
}

// Invalid is the error for a spec that can never work.
func Invalid(format string, args ...any) error {
	return Problemf(agents.SandboxReasonInvalidConfiguration, format, args...)
}

// Waiting is the error for something that is not there yet.
func Waiting(format string, args ...any) error {
	return Problemf(agents.SandboxReasonDependenciesNotReady, format, args...)
}

// Reason returns upstream's word for an error.
func Reason(err error) string {
	if problem, ok := errors.AsType[*Problem](err); ok {
		return problem.Reason
	}
	switch code := api.CodeOf(err); {
	case code == api.CodeInvalidRequest, code == api.CodeTooLarge, code == api.CodeForbidden:
		return agents.SandboxReasonInvalidConfiguration
	case IsUnschedulable(err), code == api.CodeTemplatePreparing, code == api.CodeVolumeInUse,
		code == api.CodeBuildFailed, strings.HasPrefix(string(code), "image_"), code == api.CodeRegistryError:
		return agents.SandboxReasonDependenciesNotReady
	}
	return agents.SandboxReasonReconcilerError
}

// IsUnschedulable reports that no node takes a sandbox for now.
func IsUnschedulable(err error) bool {
	switch api.CodeOf(err) {
	case api.CodeNoCapacity, api.CodeMemoryPressure, api.CodeDiskPressure, api.CodeQuotaExceeded, api.CodeNodeNotFound, api.CodeNodeCordoned:
		return true
	}
	return false
}

// Conditions are those of one generation of a resource.
type Conditions struct {
	List       *[]metav1.Condition
	Generation int64
}

// Set adds or changes one.
func (c Conditions) Set(kind agents.ConditionType, status metav1.ConditionStatus, reason, message string) {
	meta.SetStatusCondition(c.List, metav1.Condition{Type: string(kind), Status: status, Reason: reason, Message: clip(message), ObservedGeneration: c.Generation})
}

// Get returns one, which is zero if it is absent.
func (c Conditions) Get(kind agents.ConditionType) metav1.Condition {
	if found := meta.FindStatusCondition(*c.List, string(kind)); found != nil {
		return *found
	}
	return metav1.Condition{}
}

// Holds reports that one is true.
func (c Conditions) Holds(kind agents.ConditionType) bool {
	return c.Get(kind).Status == metav1.ConditionTrue
}

// Remove drops one.
func (c Conditions) Remove(kind agents.ConditionType) {
	meta.RemoveStatusCondition(c.List, string(kind))
}

// Events records Kubernetes events.
type Events struct {
	Recorder events.EventRecorder
}

// Tell records what has gone as it should.
func (e Events) Tell(about runtime.Object, reason, message string) {
	e.Recorder.Eventf(about, nil, corev1.EventTypeNormal, reason, reason, "%s", clip(message))
}

// Warn records what has not.
func (e Events) Warn(about runtime.Object, reason, message string) {
	e.Recorder.Eventf(about, nil, corev1.EventTypeWarning, reason, reason, "%s", clip(message))
}

// clip fits a text into an event. Both its ends are kept, since a build's error ends with
// its last output.
func clip(text string) string {
	const half = 500
	if len(text) > 2*half {
		text = text[:half] + " … " + text[len(text)-half:]
	}
	return strings.ToValidUTF8(text, "")
}
