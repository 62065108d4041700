package api

// BuildRequest bakes a template, and replaces any of the same name once it has
// succeeded. Its source is an image in a registry, a checkpoint, or an OCI
// archive: for that the body is multipart/form-data, with this as the part
// "request" and then the archive as the part "image".
type BuildRequest struct {
	Name        string         `json:"name"`
	Image       string         `json:"image,omitempty" doc:"A registry reference. With an uploaded archive, only a note of where it came from."`
	Credentials *Credentials   `json:"credentials,omitempty"`
	Checkpoint  *CheckpointRef `json:"checkpoint,omitempty"`
	Start       string         `json:"start,omitempty" doc:"Left running in the snapshot. A script for /bin/sh, or a JSON array of a program and its arguments."`
	Ready       string         `json:"ready,omitempty" doc:"In the same form; repeated until it succeeds."`

	Secrets []SecretBinding `json:"secrets,omitempty" maxItems:"64" doc:"The start command gets their placeholders, and every sandbox these bindings."`
	Publish bool            `json:"publish,omitempty" doc:"Make it available to all tenants; for operators."`

	ReadyTimeoutSeconds int64 `json:"ready_timeout_seconds,omitempty" minimum:"0" maximum:"86400" doc:"The default is 300."`
	Size
}

// Credentials log in to the image's registry. The node does not keep them.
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
