package project

import (
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"

	"github.com/kilnvm/kiln/imagebuild/compose"
)

// takeFiles has the project refer only to paths in the sandbox. written is the project with
// its paths as they were typed.
func (p *Project) takeFiles(loaded, written *types.Project) {
	var paths []*string // on this machine
	for _, name := range slices.Sorted(maps.Keys(loaded.Services)) {
		for i, mount := range loaded.Services[name].Volumes {
			if mount.Type != types.VolumeTypeBind {
				continue
			}
			// A file that someone else wrote must not help itself to ~/.ssh, and /var/run/docker.sock is the sandbox's.
			if isBelow(mount.Source, loaded.WorkingDir) || isTypedRelative(written.Services[name], mount.Target) {
				paths = append(paths, &loaded.Services[name].Volumes[i].Source)
			} else {
				p.Notes = append(p.Notes, fmt.Sprintf("The service %s mounts the sandbox's own %s; only relative paths are sent from this machine", name, mount.Source))
			}
		}
	}
	secrets, configs := objectsOf(loaded.Secrets), objectsOf(loaded.Configs)
	for kind, objects := range map[string]map[string]*types.FileObjectConfig{"secrets": secrets, "configs": configs} {
		for name, object := range objects {
			if object.File != "" {
				paths = append(paths, &object.File)
			} else if object.Environment != "" {
				inside := path.Join(".kiln-"+kind, name)
				p.Texts[inside] = []byte(loaded.Environment[object.Environment])
				object.File, object.Environment, object.Content = path.Join(compose.ProjectDir, inside), "", ""
			}
		}
	}
	p.send(loaded.WorkingDir, paths)
	for name, object := range secrets {
		loaded.Secrets[name] = types.SecretConfig(*object)
	}
	for name, object := range configs {
		loaded.Configs[name] = types.ConfigObjConfig(*object)
	}
}

func objectsOf[T types.SecretConfig | types.ConfigObjConfig](all map[string]T) map[string]*types.FileObjectConfig {
	objects := map[string]*types.FileObjectConfig{}
	for name, object := range all {
		objects[name] = new(types.FileObjectConfig(object))
	}
	return objects
}

func isBelow(file, dir string) bool {
	return file == dir || strings.HasPrefix(file, strings.TrimSuffix(dir, "/")+"/")
}

func isTypedRelative(service types.ServiceConfig, target string) bool {
	return slices.ContainsFunc(service.Volumes, func(mount types.ServiceVolumeConfig) bool {
		return mount.Target == target && !filepath.IsAbs(mount.Source) && !strings.HasPrefix(mount.Source, "~")
	})
}

// send puts paths in the project's folder, as they lie to each other and to dir.
func (p *Project) send(dir string, paths []*string) {
	for _, file := range paths {
		for !isBelow(*file, dir) {
			dir = filepath.Dir(dir)
		}
	}
	for _, file := range paths {
		name, _ := filepath.Rel(dir, *file)
		if _, err := os.Stat(*file); !os.IsNotExist(err) { // Docker makes a folder of what is missing
			p.Files[name] = *file
		}
		*file = path.Join(compose.ProjectDir, name)
	}
}
