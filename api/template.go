package api

import "time"

// DefaultTemplate is the template of a create that names none.
const DefaultTemplate = "base"

// InterpreterTemplate is the template that E2B's code interpreter SDKs ask for.
const InterpreterTemplate = "code-interpreter-v1"

// DesktopTemplate is the template that E2B's desktop SDKs ask for.
const DesktopTemplate = "desktop"

// DockerTemplate is the template that a Compose project is built on.
const DockerTemplate = "docker-engine"

// DefaultTag is the tag that a template's name alone stands for.
const DefaultTag = "latest"

// Template is one build of a named starting point: an image, booted and ready.
// Wherever one is asked for, it goes by NAME, NAME:TAG or its BuildID.
type Template struct {
	Name        string          `json:"name"`
	Tags        []string        `json:"tags,omitempty" doc:"A build with none is unused, and may be collected unless it is from a checkpoint."`
	BuildID     string          `json:"build_id" doc:"Always stands for the same image and recipe."`
	Image       string          `json:"image,omitempty"`
	ImageDigest string          `json:"image_digest,omitempty"`
	Config      *ImageConfig    `json:"config,omitempty"`
	Start       string          `json:"start,omitempty"`
	Ready       string          `json:"ready,omitempty"`
	Init        bool            `json:"init,omitempty" doc:"The image's systemd runs, with its enabled services."`
	SharedBake  bool            `json:"shared_bake,omitempty" doc:"All tenants start from its owner's snapshot."`
	Secrets     []SecretBinding `json:"secrets,omitempty" doc:"Every sandbox of the template gets these."`
	Published   bool            `json:"published,omitempty" doc:"The operator has made it available to all tenants."`
	Size
	Maximum
	Sizes     []Size    `json:"sizes,omitempty" doc:"Those for which the caller has a snapshot."`
	Kernel    Kernel    `json:"kernel"`
	Platform  Platform  `json:"platform"`
	CreatedAt time.Time `json:"created_at"`

	FromCheckpoint bool          `json:"from_checkpoint,omitempty" doc:"No recipe can bake it again, so it has one size and one platform."`
	Sandbox        string        `json:"sandbox,omitempty" doc:"Whose checkpoint it was."`
	SandboxEgress  *EgressPolicy `json:"sandbox_egress,omitempty" doc:"That sandbox's policy, which a create gets unless it states another."`
}

// Kernel is the guest kernel that a template was baked with.
type Kernel struct {
	Flavor  string `json:"flavor" doc:"tuned, stock or custom."`
	Release string `json:"release"`
}

// TemplateList lists builds by name, and then the newest first.
type TemplateList struct {
	Templates []Template `json:"templates"`
}
