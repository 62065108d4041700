// Package crashpoint names the steps at which the node's death would matter, so
// that a test can kill it at each of them in turn.
package crashpoint

import (
	"os"
	"syscall"
)

// Variable is the environment variable that names the point at which to die.
const Variable = "KILN_CRASH_AT"

// A Point is an operation and the step of it that has just been taken.
type Point string

// All lists every point.
var All []Point

// The points, in the order in which each operation reaches them.
var (
	CreateDisks     = point("create.disks")
	CreateStarted   = point("create.started")
	CreateCommitted = point("create.committed")

	PauseCaptured  = point("pause.captured")
	PauseSealed    = point("pause.sealed")
	PauseCommitted = point("pause.committed")

	ResumeClaimed   = point("resume.claimed")
	ResumeStarted   = point("resume.started")
	ResumeCommitted = point("resume.committed")

	ForkCaptured  = point("fork.captured")
	ForkStarted   = point("fork.started")
	ForkCommitted = point("fork.committed")

	CheckpointCaptured  = point("checkpoint.captured")
	CheckpointCommitted = point("checkpoint.committed")

	RollbackStarted   = point("rollback.started")
	RollbackCommitted = point("rollback.committed")

	SleepSaved  Point = "sleep-saved"  // the VMM is still the guest's
	SleepMarked Point = "sleep-marked" // it is not, and still runs
	WakeLoaded  Point = "wake-loaded"  // the next is not yet

	UploadChunks    = point("upload.chunks")
	UploadManifest  = point("upload.manifest")
	UploadDone      = point("upload.done")
	UploadPublished = point("upload.published")

	DeleteCommitted       = point("delete.committed")
	ResizeBegun     Point = "resize-begun"    // the record has the larger size, and the guest the old one
	VolumesClaimed  Point = "volumes-claimed" // the store names a sandbox that has no record
	VolumesSaved    Point = "volumes-saved"   // a deleted sandbox still has the disks that its volumes now have
	DeleteStopped         = point("delete.stopped")
	DeleteDisowned        = point("delete.disowned")
)

func point(name string) Point {
	All = append(All, Point(name))
	return Point(name)
}

var armed = Point(os.Getenv(Variable))

// Reach kills the process, as kill -9 would, if p is the armed point. Only a
// simulation replaces it.
var Reach = func(p Point) {
	if p == armed && p != "" {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}
