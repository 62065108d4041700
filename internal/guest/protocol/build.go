package protocol

// A guest that runs a Dockerfile's steps keeps named folders on its private disk.
// Each step sees an overlay of some of them on the image, and its changes become one
// more. Such a guest is never captured, and its agent is as new as its node.
const (
	// BuildRoute moves the folder ?name= as a tar stream. PUT makes it. GET sends it,
	// with an overlay's marks turned into an image layer's whiteouts.
	BuildRoute = "/kiln/v1/build"
	// StepProgram, started as a command, reads a Step as JSON from its standard input
	// and exits with the step's status. It is the agent's own file.
	StepProgram = "/proc/1/exe"
)

// A Step is one RUN.
type Step struct {
	// Layers are the folders that lie on the image, bottom first.
	Layers []string
	// Changes names the folder that the step makes.
	Changes string

	Argv          []string
	Env           map[string]string
	User, Workdir string
	Offline       bool
	// Mounts are made in order.
	Mounts []StepMount
}

// MountContent is the file or folder, within a named folder, that a mount shows.
const MountContent = "content"

// A StepMount covers a path during one step, and leaves no trace in its changes. With
// neither Folder nor File, it is an empty tmpfs.
type StepMount struct {
	Target   string
	ReadOnly bool

	Folder string
	// Discard has Folder removed after the step.
	Discard bool
	File    *StepFile
	// Size bounds a tmpfs. Zero means half of the memory.
	Size int64
}

// A StepFile is kept in memory only.
type StepFile struct {
	Content        []byte
	UID, GID, Mode uint32
}
