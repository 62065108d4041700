package api

// ImageConfig is how an image asks to be run. Its names are those of an image's own
// configuration. Sandboxes follow Env, User and WorkingDir; a build with Autostart
// follows Entrypoint, Cmd and Healthcheck; a Dockerfile's FROM inherits all of it.
type ImageConfig struct {
	Env          []string          `json:"Env,omitempty"`
	User         string            `json:"User,omitempty"`
	WorkingDir   string            `json:"WorkingDir,omitempty"`
	Entrypoint   []string          `json:"Entrypoint,omitempty"`
	Cmd          []string          `json:"Cmd,omitempty"`
	Healthcheck  *Healthcheck      `json:"Healthcheck,omitempty"`
	Shell        []string          `json:"Shell,omitempty"`
	OnBuild      []string          `json:"OnBuild,omitempty"`
	Labels       map[string]string `json:"Labels,omitempty"`
	ExposedPorts map[string]Empty  `json:"ExposedPorts,omitempty"`
	Volumes      map[string]Empty  `json:"Volumes,omitempty"`
	StopSignal   string            `json:"StopSignal,omitempty"`
}

// WorkdirLabel is a label by which an image gives its sandboxes another working folder than
// its WorkingDir. "~" is each user's home. A Dockerfile that starts from the image ignores it.
const WorkdirLabel = "kiln.workdir"

// Healthcheck is an image's HEALTHCHECK. Its times are in nanoseconds.
type Healthcheck struct {
	Test          []string `json:"Test,omitempty" doc:"NONE, or CMD and a program with its arguments, or CMD-SHELL and a script."`
	Interval      int64    `json:"Interval,omitempty"`
	Timeout       int64    `json:"Timeout,omitempty"`
	StartPeriod   int64    `json:"StartPeriod,omitempty"`
	StartInterval int64    `json:"StartInterval,omitempty"`
	Retries       int      `json:"Retries,omitempty"`
}

// Empty is the value in a map that stands for a set.
type Empty struct{}
