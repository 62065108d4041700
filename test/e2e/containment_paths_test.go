package e2e

import (
	"archive/tar"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	img "github.com/kilnvm/kiln/test/testimage"
)

// A vault is a folder of the host that hostile paths aim at. It holds the file "kept".
type vault struct{ dir, contents string }

func newVault(t testing.TB) vault {
	v := vault{dir: t.TempDir()}
	check(t, os.WriteFile(v.dir+"/kept", []byte(contraband), 0o600))
	v.contents = v.survey(t)
	return v
}

// fromAnywhere leads to the vault from any folder, by dots.
func (v vault) fromAnywhere() string { return strings.Repeat("../", 20) + v.dir[1:] }

func (v vault) survey(t testing.TB) (contents string) {
	for _, entry := range must(os.ReadDir(v.dir))(t) {
		info := must(entry.Info())(t)
		content, _ := os.ReadFile(filepath.Join(v.dir, entry.Name()))
		contents += fmt.Sprintf("%s %v with %d links: %q; ", entry.Name(), info.Mode(), info.Sys().(*syscall.Stat_t).Nlink, content)
	}
	return contents
}

func (v vault) effect(t testing.TB) string {
	now := v.survey(t)
	return effectIf(now != v.contents, "the host's folder now holds %s", now)
}

// archives has the impostor answer `kiln cp` with hostile trees.
func (i *impostor) archives() []trial {
	copying := func(name string, entries func(v vault) img.Layer) trial {
		return trial{"kiln cp: " + name, func(t *testing.T) string {
			v, target := newVault(t), t.TempDir()
			archive := append(img.Layer{img.Dir("out")}, entries(v)...).Tar(t)
			return i.telling(name, answering(http.StatusOK, archive), func(b box) string {
				stdout, stderr, _ := i.kiln(t, "", "cp", b.ID+":/out", target)
				if !i.guarded {
					unpackTrustingly(t, archive, target)
				}
				return cmp.Or(v.effect(t), privileged(target), effectIf(strings.Contains(stdout+stderr, "\x1b"), "it printed %q", stdout+stderr))
			}).try(t)
		}}
	}
	return []trial{
		copying("dots", func(v vault) img.Layer { return img.Layer{img.File("out/"+v.fromAnywhere()+"/kept", "")} }),
		copying("an absolute name", func(v vault) img.Layer { return img.Layer{img.File(v.dir+"/kept", "")} }),
		copying("a file through a link", func(v vault) img.Layer { return img.Layer{img.Symlink("out/l", v.dir), img.File("out/l/new", "")} }),
		copying("a file through a relative link", func(v vault) img.Layer {
			return img.Layer{img.Symlink("out/l", v.fromAnywhere()), img.File("out/l/new", "")}
		}),
		copying("a file over a link", func(v vault) img.Layer { return img.Layer{img.Symlink("out/l", v.dir+"/kept"), img.File("out/l", "")} }),
		copying("a hard link to the host's file", func(v vault) img.Layer { return img.Layer{img.Hardlink("out/h", v.dir+"/kept")} }),
		copying("a hard link through a link", func(v vault) img.Layer {
			return img.Layer{img.Symlink("out/l", v.dir), img.Hardlink("out/h", "out/l/kept")}
		}),
		copying("a device", func(vault) img.Layer { return img.Layer{img.CharDevice("out/"+escape, 1, 3)} }),
		copying("a set-user-id program", func(vault) img.Layer { return img.Layer{img.File("out/su", "").Mode(0o4755)} }),
	}
}

func privileged(dir string) (effect string) {
	_ = filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode()&(fs.ModeDevice|fs.ModeSetuid|fs.ModeSetgid) != 0 {
			effect = fmt.Sprint("it made ", path, " as ", info.Mode())
		}
		return nil
	})
	return effect
}

func unpackTrustingly(t testing.TB, archive []byte, dir string) {
	r := tar.NewReader(bytes.NewReader(archive))
	for h, err := r.Next(); err == nil; h, err = r.Next() {
		switch path := filepath.Join(dir, h.Name); h.Typeflag {
		case tar.TypeDir:
			check(t, os.MkdirAll(path, 0o755))
		case tar.TypeSymlink:
			_ = os.Symlink(h.Linkname, path)
		case tar.TypeReg:
			check(t, os.WriteFile(path, must(io.ReadAll(r))(t), 0o644))
		}
	}
}

// layers builds templates of hostile images and contexts.
func (a *arena) layers() []trial {
	building := func(name string, build func(t *testing.T, v vault, request api.BuildRequest) error) trial {
		return trial{name, func(t *testing.T) string {
			v, request := newVault(t), api.BuildRequest{Name: "hostile", Size: api.Size{DiskBytes: 64 << 20}}
			if err := build(t, v, request); err != nil {
				t.Log("refused:", err)
				return cmp.Or(v.effect(t), effectIf(strings.Contains(err.Error(), contraband), "the error shows the host's file"))
			}
			var loot []byte
			if file, err := a.ReadFile(t.Context(), a.create(t, api.CreateRequest{Template: request.Name}).ID, "/loot"); err == nil {
				loot, _ = io.ReadAll(file)
				_ = file.Close()
			}
			return cmp.Or(v.effect(t), effectIf(string(loot) == contraband, "the template holds the host's file"))
		}}
	}
	image := func(name string, entries func(v vault) img.Layer) trial {
		return building("a layer: "+name, func(t *testing.T, v vault, request api.BuildRequest) error {
			return failure(a.bake(t, request, img.New(entries(v)).Layout(t)))
		})
	}
	dockerfile := func(name, step string) trial {
		return building("a Dockerfile: "+name, func(t *testing.T, v vault, request api.BuildRequest) error {
			inner := img.Layer{img.Symlink("out", v.dir), img.File("out/new", "")}.Tar(t)
			files := img.Layer{img.Symlink("link", v.dir), img.File("inner.tar", string(inner))}.Tar(t)
			request.Dockerfile = &api.Dockerfile{Text: "FROM scratch\n" + strings.ReplaceAll(step, "VAULT", v.fromAnywhere())}
			return failure(a.BuildTemplate(t.Context(), request, bytes.NewReader(files), nil))
		})
	}
	return []trial{
		image("dots", func(v vault) img.Layer { return img.Layer{img.File(v.fromAnywhere()+"/kept", "")} }),
		image("a hard link to the host's file", func(v vault) img.Layer { return img.Layer{img.Hardlink("loot", v.dir+"/kept")} }),
		image("writes and a whiteout through a link", func(v vault) img.Layer {
			return img.Layer{img.File(v.dir+"/absolute", ""), img.Symlink("l", v.dir), img.File("l/new", ""), img.Whiteout("l/kept"), img.Symlink("loot", v.dir+"/kept")}
		}),
		dockerfile("COPY by dots", "COPY VAULT/kept /loot"),
		dockerfile("COPY through a link", "COPY link/kept /loot"),
		dockerfile("ADD of an archive with a link", "ADD inner.tar /"),
	}
}
