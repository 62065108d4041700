package compose

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	_ "embed"
	"encoding/json"
	"fmt"
	"runtime"

	"github.com/kilnvm/kiln/imagebuild/dockerfile"
)

var (
	//go:embed scripts/up
	upScript []byte
	//go:embed scripts/service
	serviceScript []byte
)

type namedImage struct {
	name string
	*dockerfile.Image
}

type file struct {
	name    string
	content []byte
}

// archive cannot fail, since it writes to memory.
func archive(files ...file) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, f := range files {
		_ = w.WriteHeader(&tar.Header{Name: f.name, Mode: 0o755, Size: int64(len(f.content))})
		_, _ = w.Write(f.content)
	}
	_ = w.Close()
	return out.Bytes()
}

func encode(value any) []byte {
	encoded, _ := json.Marshal(value) // it is made of strings and numbers
	return encoded
}

// ownFiles is the archive of the scripts, and of what `docker load` needs to know the images.
// Each has its settings there, and in place of its files one that says where those are.
func ownFiles(images []namedImage) []byte {
	var saved []file
	var manifest []map[string]any
	for i, image := range images {
		layer := file{fmt.Sprintf("%d.tar", i), archive(file{"kiln-files", fmt.Appendf(nil, "%s/images/%d", ownDir, i)})}
		config := file{fmt.Sprintf("%d.json", i), encode(map[string]any{
			"architecture": runtime.GOARCH, "os": "linux", "config": image.Config,
			"rootfs": map[string]any{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", sha256.Sum256(layer.content))}},
		})}
		saved = append(saved, layer, config)
		manifest = append(manifest, map[string]any{"Config": config.name, "RepoTags": []string{image.name + ":latest"}, "Layers": []string{layer.name}})
	}
	return archive(file{"up", upScript}, file{"service", serviceScript}, file{"images.tar", archive(append(saved, file{"manifest.json", encode(manifest)})...)})
}
