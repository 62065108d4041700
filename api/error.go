package api

import (
	"errors"
	"fmt"
	"net/http"
)

// Error is a problem as RFC 9457 describes it.
type Error struct {
	Title  string `json:"title"`
	Status int    `json:"status"`
	Code   Code   `json:"code" doc:"Stable; programs should look at this."`
	Detail string `json:"detail" doc:"The cause and the remedy, for people."`
	Retry  Retry  `json:"retry" doc:"Whether to send the same request again: here after a wait, elsewhere, or never."`

	RetryAfterSeconds int64 `json:"retry_after_seconds,omitempty" doc:"With rate_limited and template_preparing, and after a wait for room; the header Retry-After has the same."`

	// RequestID is the answer's RequestIDHeader, by which an operator finds the call in the log.
	RequestID string `json:"-"`
}

func (e *Error) Error() string { return e.Detail }

// Errorf makes an error with the status that belongs to its code.
func Errorf(code Code, format string, args ...any) *Error {
	status, ok := statuses[code]
	if !ok {
		status = http.StatusInternalServerError
	}
	return &Error{Title: http.StatusText(status), Status: status, Code: code, Detail: fmt.Sprintf(format, args...), Retry: retryFor(code, status)}
}

// CodeOf returns the code of the Error in err's chain, or "" if there is none.
func CodeOf(err error) Code {
	if problem, ok := errors.AsType[*Error](err); ok {
		return problem.Code
	}
	return ""
}

// Code names a kind of error.
type Code string

// The request is at fault.
const (
	CodeInvalidRequest       Code = "invalid_request"
	CodeTooLarge             Code = "too_large"
	CodeUnauthorized         Code = "unauthorized"
	CodeNotFound             Code = "not_found" // no such route
	CodeSandboxNotFound      Code = "sandbox_not_found"
	CodeTemplateNotFound     Code = "template_not_found"
	CodeCheckpointNotFound   Code = "checkpoint_not_found"
	CodeVolumeNotFound       Code = "volume_not_found"
	CodeProcessNotFound      Code = "process_not_found"
	CodeFileNotFound         Code = "file_not_found"
	CodeImageNotFound        Code = "image_not_found"
	CodeImageInvalid         Code = "image_invalid"
	CodeImageDenied          Code = "image_denied" // the registry wants other credentials
	CodeProgramNotFound      Code = "program_not_found"
	CodeProgramNotExecutable Code = "program_not_executable"
	CodeBuildFailed          Code = "build_failed"
	CodeIdempotencyMismatch  Code = "idempotency_mismatch"
	CodeCursorExpired        Code = "cursor_expired"
	CodeForbidden            Code = "forbidden" // by the key's scope, or by the operator's ceiling
	CodeTenantSuspended      Code = "tenant_suspended"
	CodeQuotaExceeded        Code = "quota_exceeded"
	CodeRateLimited          Code = "rate_limited"
	CodeTenantNotFound       Code = "tenant_not_found"
	CodeKeyNotFound          Code = "key_not_found"
	CodeWebhookNotFound      Code = "webhook_not_found"
	CodeSecretNotFound       Code = "secret_not_found"
)

// The sandbox is not in a state to do what was asked.
const (
	CodeSandboxPaused    Code = "sandbox_paused"
	CodeSandboxFailed    Code = "sandbox_failed"
	CodeSandboxElsewhere Code = "sandbox_elsewhere" // another node has it
	CodeSandboxExhausted Code = "sandbox_exhausted" // out of memory, processes or disk
	CodeRevisionMismatch Code = "revision_mismatch"
	CodeAlreadyExists    Code = "already_exists"
	CodeVolumeInUse      Code = "volume_in_use"
	CodeNeedsBoot        Code = "needs_boot" // to take that size
	CodeLimitReached     Code = "limit_reached"
	CodeInterrupted      Code = "interrupted" // by a rollback, or by the node stopping
	CodePlatformMismatch Code = "platform_mismatch"
	CodeSnapshotDamaged  Code = "snapshot_damaged"
	CodeNoMemory         Code = "no_memory" // the snapshot is of the disk alone
)

// The node cannot do it now. The same request may work later, or on another node.
const (
	CodeNoCapacity        Code = "no_capacity"
	CodeMemoryPressure    Code = "memory_pressure"
	CodeDiskPressure      Code = "disk_pressure"
	CodeSandboxHeld       Code = "sandbox_held" // it stands still until there is room for it to grow
	CodeStoreUnavailable  Code = "store_unavailable"
	CodeKeyUnavailable    Code = "key_unavailable"
	CodeSecretUnavailable Code = "secret_unavailable"
	CodeSignOnUnavailable Code = "sign_on_unavailable"
	CodeTemplatePreparing Code = "template_preparing" // the snapshot that was asked for is being baked

	CodeVolumeUnavailable  Code = "volume_unavailable"  // this node cannot get its content yet
	CodeSandboxUnavailable Code = "sandbox_unavailable" // its node is out of touch with the fleet or the store
)

// The host cannot be managed as asked.
const (
	CodeNotAppliance Code = "not_appliance"
	CodeHostRefused  Code = "host_refused" // it would lose state or sandboxes, or the config is not on trial
	CodeHostBusy     Code = "host_busy"    // rebooting, or trying a release or a config; ask again later
	CodeHostLocked   Code = "host_locked"  // its TPM does not unlock its data disk
)

// The fleet cannot do it.
const (
	CodeNotInFleet      Code = "not_in_fleet"
	CodeNodeNotFound    Code = "node_not_found" // none has that id, or those labels
	CodeNodeCordoned    Code = "node_cordoned"
	CodeNodeUnreachable Code = "node_unreachable"
	CodeNodeAlive       Code = "node_alive" // so it cannot be removed
)

// Something broke.
const (
	CodeStartFailed   Code = "start_failed"
	CodeGuestError    Code = "guest_error"
	CodePortClosed    Code = "port_closed"    // nothing listens on that port in the guest
	CodeRegistryError Code = "registry_error" // a push or pull could not be carried out
	CodeInternal      Code = "internal"
)

var statuses = func() map[Code]int {
	byCode := map[Code]int{}
	for status, codes := range map[int][]Code{
		http.StatusBadRequest:            {CodeInvalidRequest},
		http.StatusUnauthorized:          {CodeUnauthorized},
		http.StatusGone:                  {CodeCursorExpired},
		http.StatusRequestEntityTooLarge: {CodeTooLarge},
		http.StatusBadGateway:            {CodeGuestError, CodePortClosed, CodeRegistryError},
		http.StatusForbidden:             {CodeForbidden, CodeTenantSuspended},
		http.StatusTooManyRequests:       {CodeQuotaExceeded, CodeRateLimited},
		http.StatusInsufficientStorage:   {CodeSandboxExhausted},
		http.StatusNotFound: {
			CodeNotFound, CodeSandboxNotFound, CodeTemplateNotFound, CodeCheckpointNotFound,
			CodeProcessNotFound, CodeFileNotFound, CodeImageNotFound, CodeTenantNotFound, CodeKeyNotFound, CodeSecretNotFound,
			CodeNodeNotFound, CodeVolumeNotFound, CodeWebhookNotFound,
		},
		http.StatusConflict: {
			CodeIdempotencyMismatch, CodeSandboxPaused, CodeSandboxFailed, CodeSandboxElsewhere, CodeAlreadyExists,
			CodeLimitReached, CodeInterrupted, CodePlatformMismatch, CodeSnapshotDamaged, CodeNoMemory,
			CodeNotAppliance, CodeHostRefused, CodeNotInFleet, CodeNodeAlive, CodeVolumeInUse, CodeNeedsBoot, CodeRevisionMismatch,
		},
		http.StatusUnprocessableEntity: {
			CodeImageInvalid, CodeImageDenied, CodeProgramNotFound, CodeProgramNotExecutable, CodeBuildFailed,
		},
		http.StatusServiceUnavailable: {
			CodeNoCapacity, CodeMemoryPressure, CodeDiskPressure, CodeStoreUnavailable, CodeKeyUnavailable, CodeSecretUnavailable,
			CodeTemplatePreparing, CodeSandboxUnavailable, CodeSandboxHeld, CodeVolumeUnavailable, CodeSignOnUnavailable,
			CodeHostBusy, CodeHostLocked, CodeNodeCordoned, CodeNodeUnreachable,
		},
	} {
		for _, code := range codes {
			byCode[code] = status
		}
	}
	return byCode
}()
