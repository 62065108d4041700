package api

import "fmt"

// BuildRequest bakes a template, and gives it its name once it has succeeded. Its
// source is an image in a registry, a checkpoint, an OCI archive, a Dockerfile or
// a Compose project. To send an archive, the body is multipart/form-data, with this as the
// part "request" and then the part "image", or for the last two the part "context".
type BuildRequest struct {
	Name        string         `json:"name"`
	Tags        []string       `json:"tags,omitempty" maxItems:"64" doc:"More tags, beside the one in the name or latest."`
	Image       string         `json:"image,omitempty" doc:"A registry reference. With an uploaded archive, only a note of where it came from."`
	Credentials *Credentials   `json:"credentials,omitempty"`
	Checkpoint  *CheckpointRef `json:"checkpoint,omitempty"`
	Dockerfile  *Dockerfile    `json:"dockerfile,omitempty"`
	Compose     *Compose       `json:"compose,omitempty"`
	Start       string         `json:"start,omitempty" doc:"Left running in the snapshot. A script for /bin/sh, or a JSON array of a program and its arguments."`
	Ready       string         `json:"ready,omitempty" doc:"In the same form; repeated until it succeeds."`
	Autostart   bool           `json:"autostart,omitempty" doc:"Take start from the image's ENTRYPOINT and CMD, and ready from its HEALTHCHECK, unless they are given."`
	Init        string         `json:"init,omitempty" enum:"always,auto" doc:"Start the image's systemd, and wait for its enabled services. With auto, an image may have none."`

	Labels map[string]string `json:"labels,omitempty" maxProperties:"64" doc:"What the build uses is counted under these."`

	Logins  map[string]*Credentials `json:"logins,omitempty" doc:"For the images that a Dockerfile names, by their registry's host. Docker Hub is docker.io."`
	Builder Size                    `json:"builder,omitzero" doc:"The size of the VM for a Dockerfile's RUN steps."`
	Egress  *EgressPolicy           `json:"egress,omitempty" doc:"What the build may reach: by FROM, ADD and RUN, and by the start command."`

	Secrets    []SecretBinding `json:"secrets,omitempty" maxItems:"64" doc:"The start command gets their placeholders, and every sandbox these bindings."`
	Publish    bool            `json:"publish,omitempty" doc:"Make it available to all tenants; for operators."`
	SharedBake bool            `json:"shared_bake,omitempty" doc:"Let all tenants start from this snapshot. Its commands must keep no roots and make no secret."`

	ReadyTimeoutSeconds int64 `json:"ready_timeout_seconds,omitempty" minimum:"0" maximum:"86400" doc:"The default is 300."`
	TimeoutSeconds      int64 `json:"timeout_seconds,omitempty" minimum:"0" doc:"Of the whole build. The node has a default, which is also the most."`
	NoCache             bool  `json:"no_cache,omitempty" doc:"Bake anew, even if an earlier build is the same. A Dockerfile's steps all run."`
	// WaitForRoomSeconds is how long the build may wait for room. It goes in the query.
	WaitForRoomSeconds int64 `json:"-"`
	Size
	// Maximum is the node's default, but for the fields that are set.
	Maximum
}

// ReadyOnPort is a value for BuildRequest.Ready that waits until a TCP port takes connections.
// It needs no program in the image.
func ReadyOnPort(port int) string {
	return fmt.Sprintf(`["/run/kiln/kiln-guest","listens","%d"]`, port)
}

// The values of BuildRequest.Init.
const (
	InitAlways = "always"
	InitAuto   = "auto"
)

// Compose is a project of services, which run under Docker in one sandbox. The request's
// context is a tar archive of tar archives: the context of each of Images in turn, and last
// the project's folder, with ComposeFile in it.
type Compose struct {
	Images []ComposeImage `json:"images" minItems:"1" maxItems:"64"`
}

// ComposeFile names the file in a Compose project's folder. Its services build and pull nothing.
const ComposeFile = ".kiln-compose.json"

// A ComposeImage is one that a project's services run.
type ComposeImage struct {
	Name       string     `json:"name" doc:"What the project's file calls it."`
	Dockerfile Dockerfile `json:"dockerfile" doc:"For an image that is only pulled, one FROM."`
}

// Credentials log in to a registry. The node does not keep them.
type Credentials struct {
	Username      string `json:"username,omitempty"`
	Password      string `json:"password,omitempty"`
	IdentityToken string `json:"identity_token,omitempty"`
	RegistryToken string `json:"registry_token,omitempty"`
}

// BuildEvent is one line of a build's stream. The last has Template or Error.
type BuildEvent struct {
	Log      string    `json:"log,omitempty"`
	Template *Template `json:"template,omitempty"`
	Error    *Error    `json:"error,omitempty"`
}
