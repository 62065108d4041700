package api

// A Dockerfile is the text of one, and what `docker build` would be told beside it.
type Dockerfile struct {
	Text     string            `json:"text"`
	Name     string            `json:"name,omitempty" doc:"What messages call the file. The default is Dockerfile."`
	Target   string            `json:"target,omitempty" doc:"The stage to build. The default is the last."`
	Args     map[string]string `json:"args,omitempty" doc:"Values for ARG."`
	Platform string            `json:"platform,omitempty" doc:"Such as linux/amd64. It must be the node's."`
	Secrets  map[string][]byte `json:"secrets,omitempty" doc:"By id, for RUN --mount=type=secret. The node does not keep them."`
	NoCache  bool              `json:"no_cache,omitempty" doc:"Run every step, and bake anew."`
}
