package containers

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/trust"
)

// addedFile, in a container's bundle, has the variables that it was given here.
const addedFile = "kiln-variables.json"

// prepare changes the container or the process that a runtime's arguments are about to start.
func prepare(args []string) error {
	certificate := trust.Installed("/")
	switch bundle, process := option(args, "--bundle"), option(args, "--process"); {
	case certificate == "":
	case bundle != "" && (slices.Contains(args, "create") || slices.Contains(args, "run")):
		return editJSON(filepath.Join(bundle, "config.json"), func(config object) error { return prepareContainer(bundle, config, certificate) })
	case process != "":
		// containerd runs this in the bundle. Podman keeps the process's file in a folder of it.
		for _, bundle := range []string{".", filepath.Dir(filepath.Dir(process))} {
			var added map[string]string
			if content, err := os.ReadFile(filepath.Join(bundle, addedFile)); err == nil && json.Unmarshal(content, &added) == nil {
				return editJSON(process, func(process object) error {
					addVariables(process, added)
					return nil
				})
			}
		}
	}
	return nil
}

func option(args []string, name string) string {
	if i := slices.Index(args, name); i >= 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

// An object keeps every field of an OCI configuration, known or not.
type object = map[string]any

func editJSON(path string, change func(object) error) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	decoder, value := json.NewDecoder(bytes.NewReader(content)), object{}
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return err
	}
	changeErr := change(value)
	if content, err = json.Marshal(value); err == nil {
		err = os.WriteFile(path, content, 0o600)
	}
	return errors.Join(changeErr, err)
}

func prepareContainer(bundle string, config object, certificate string) (err error) {
	root, _ := config["root"].(object)
	rootfs, _ := root["path"].(string)
	process, _ := config["process"].(object)
	if rootfs == "" || process == nil {
		return nil // for the runtime to refuse
	}
	if !filepath.IsAbs(rootfs) {
		rootfs = filepath.Join(bundle, rootfs)
	}
	var added map[string]string
	if strings.Contains(bundle, "/buildkit/") || strings.HasPrefix(filepath.Base(bundle), "buildah") {
		added, err = lendRoots(bundle, rootfs, config, certificate)
	} else {
		err = within(rootfs, func() (err error) {
			added, err = trust.InstallInContainer(certificate, variablesOf(process))
			return err
		})
	}
	addVariables(process, added)
	encoded, _ := json.Marshal(added) // strings always can be
	return errors.Join(err, os.WriteFile(filepath.Join(bundle, addedFile), encoded, 0o600))
}

// lendRoots is for a step of a build, whose files become an image that may be pushed anywhere.
// The CA is in none of them: /dev is memory.
func lendRoots(bundle, rootfs string, config object, certificate string) (map[string]string, error) {
	const inside = "/dev/kiln-roots.crt"
	roots, file := trust.Roots("/"), filepath.Join(bundle, filepath.Base(inside))
	err := within(rootfs, func() error {
		if own := trust.Roots("/"); own != "" {
			roots = own + "\n" + certificate
		}
		return nil
	})
	if err := errors.Join(err, os.WriteFile(file, []byte(roots), 0o644), os.Chmod(file, 0o644)); err != nil {
		return nil, err
	}
	mounts, _ := config["mounts"].([]any)
	config["mounts"] = append(mounts, object{"destination": inside, "type": "bind", "source": file, "options": []string{"bind"}})
	return map[string]string{
		"NODE_EXTRA_CA_CERTS": inside, "SSL_CERT_FILE": inside, "REQUESTS_CA_BUNDLE": inside, "CURL_CA_BUNDLE": inside, "GIT_SSL_CAINFO": inside,
	}, nil
}

// within runs f on a thread whose root is dir, so that no link of a container's leads out.
func within(dir string, f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so the thread ends
		err := unix.Unshare(unix.CLONE_FS)
		if err == nil {
			unix.Umask(0o022)
			err = errors.Join(unix.Chroot(dir), unix.Chdir("/"))
		}
		if err == nil {
			err = f()
		}
		result <- err
	}()
	return <-result
}

func variablesOf(process object) (env []string) {
	list, _ := process["env"].([]any)
	for _, item := range list {
		if variable, ok := item.(string); ok {
			env = append(env, variable)
		}
	}
	return env
}

// addVariables leaves alone those that the process has.
func addVariables(process object, added map[string]string) {
	env := variablesOf(process)
	for _, name := range slices.Sorted(maps.Keys(added)) {
		if !slices.ContainsFunc(env, func(variable string) bool { return strings.HasPrefix(variable, name+"=") }) {
			env = append(env, name+"="+added[name])
		}
	}
	process["env"] = env
}
