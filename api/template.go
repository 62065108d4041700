package api

import "time"

// DefaultTemplate is the template of a create that names none.
const DefaultTemplate = "base"

// Template is a named starting point: an image, booted and ready.
type Template struct {
	Name        string          `json:"name"`
	BuildID     string          `json:"build_id" doc:"Changes whenever the template is baked."`
	Image       string          `json:"image,omitempty"`
	ImageDigest string          `json:"image_digest,omitempty"`
	Start       string          `json:"start,omitempty"`
	Ready       string          `json:"ready,omitempty"`
	Secrets     []SecretBinding `json:"secrets,omitempty" doc:"Every sandbox of the template gets these."`
	Published   bool            `json:"published,omitempty" doc:"The operator has made it available to all tenants."`
	Size
	Kernel    Kernel    `json:"kernel"`
	Platform  Platform  `json:"platform"`
	CreatedAt time.Time `json:"created_at"`
}

// Kernel is the guest kernel that a template was baked with.
type Kernel struct {
	Flavor  string `json:"flavor" doc:"tuned, stock or custom."`
	Release string `json:"release"`
}

// TemplateList lists templates by name.
type TemplateList struct {
	Templates []Template `json:"templates"`
}
