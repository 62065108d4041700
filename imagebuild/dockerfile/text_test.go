package dockerfile_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	img "github.com/kilnvm/kiln/test/testimage"
)

func TestFaultsAreRefusedByLineBeforeAnyWork(t *testing.T) {
	for instruction, phrase := range map[string]string{
		"FORM scratch":                                   "unknown instruction",
		"RUN --bogus true":                               "bogus",
		"RUN --mount=type=ssh true":                      "type ssh is not supported",
		"RUN --mount=type=nfs,target=/a true":            "nfs",
		"RUN --mount=type=cache true":                    "needs a target",
		"RUN --device=vendor.example/gpu true":           "--device is not supported",
		"RUN --mount=type=secret,id=key,required true":   "--build-secret id=key",
		"RUN --mount=source=absent,target=/a true":       `no "/absent" in the context`,
		"RUN <<END\nnever ended":                         "unterminated heredoc",
		"RUN []":                                         "needs a command",
		"COPY absent /":                                  `no "absent" in the context`,
		"COPY --parents a/absent /":                      `no "a/absent" in the context`,
		"COPY [ /":                                       "no valid pattern",
		"COPY --chmod=999 a /":                           "--chmod=999",
		"COPY --chmod=rwx a /":                           "--chmod=rwx",
		"COPY --from=0 a /":                              "earlier stage",
		"COPY --from=$STAGE a /":                         "no variables",
		"COPY --from=oci:/etc a /":                       "local image",
		"COPY https://files.example/a /":                 "use ADD",
		"ADD https://files.example/a.git#main /":         "Git",
		"ADD git@files.example:a/b /":                    "Git",
		"ADD --checksum=md5:1 https://files.example/a /": "sha256",
		"EXPOSE http":                                    "not a port",
		`ENV A="${B:?is needed}"`:                        "is needed",
		"HEALTHCHECK --interval=often CMD true":          "often",
		"FROM $UNSET":                                    "is empty",
		"FROM --platform=linux/s390x scratch":            "this node runs",
		"ENV A=" + strings.Repeat("${PATH//?/$PATH}", 8): "limit",
	} {
		t.Run(phrase, func(t *testing.T) {
			b := newBench(t)
			b.file.Name = "app/Dockerfile"
			_, err := b.try("FROM scratch\nRUN true\n\n# a comment\n" + instruction + "\n")
			wantError(t, err, "app/Dockerfile:5: ", phrase)
			equal(t, "the code", api.CodeOf(err), api.CodeInvalidRequest)
			equal(t, "the steps taken", b.taken(), "")
		})
	}
}

func TestFaultsOfTheWholeFile(t *testing.T) {
	for phrase, file := range map[string]api.Dockerfile{
		"no instructions":        {Text: "# nothing\n"},
		"has no FROM":            {Text: "ARG A\n"},
		"Dockerfile:1: no build": {Text: "RUN true\n"},
		"UTF-16":                 {Text: "F\x00R\x00O\x00M\x00"},
		"limit of 1 MiB":         {Text: strings.Repeat("#\n", 1<<20)},
		`no stage named "b"`:     {Text: "FROM scratch AS a\n", Target: "b"},
		"this node builds for":   {Text: "FROM scratch\n", Platform: "linux/s390x"},
		"cannot RUN":             {Text: "FROM --platform=linux/s390x scratch AS a\nRUN true\nFROM scratch\nCOPY --from=a / /\n"},
		"limit of 64 MiB":        {Text: "FROM scratch\nENV A=a\n" + strings.Repeat("ENV A=$A$A\n", 60)},
		":2: the variables and":  {Text: "FROM scratch\nEXPOSE " + strings.Repeat("1-65535 ", 5000)},
		"up to 1000":             {Text: "FROM scratch\n" + strings.Repeat("WORKDIR /a\n", 1000)},
		"other settings":         {Text: "FROM scratch\nEXPOSE 1-65535 1-65535/udp\n"},
		"ONBUILD RUN --mount":    {Text: "FROM scratch AS a\nONBUILD RUN --mount=type=ssh true\nFROM a\n"},
	} {
		b := newBench(t)
		b.file = file
		_, err := b.try(file.Text)
		wantError(t, err, phrase)
	}
}

func TestADockerfileAsPeopleSaveIt(t *testing.T) {
	const text = "# syntax=docker/dockerfile:1\nFROM scratch\nENV A=1 \\\n  B=2\nCOPY <<END /script\necho $A\nEND\nRUN one \\\n  two\n"
	b := newBench(t)
	want := b.build(text)
	equal(t, "the files", want.files, "/ran 644 0:0 one   two\n/script 644 0:0 echo 1\n")
	for name, variant := range map[string]string{
		"CRLF":             strings.ReplaceAll(text, "\n", "\r\n"),
		"a BOM":            "\ufeff" + text,
		"lower case":       strings.NewReplacer("FROM", "from", "ENV", "env", "COPY", "Copy", "RUN", "run").Replace(text),
		"no final newline": strings.TrimSuffix(text, "\n"),
		"blanks":           strings.NewReplacer("\nFROM ", "\n\n\n  FROM\t", "\\\n", "\\ \n\n").Replace(text),
	} {
		equal(t, "the digest with "+name, b.build(variant).digest, want.digest)
	}
}

func TestCheckNamesTheImages(t *testing.T) {
	images, err := dockerfile.Check(api.Dockerfile{Args: map[string]string{"HOST": "one.example"}, Text: `ARG HOST
FROM $HOST/a AS first
FROM first
COPY --from=0 a b
COPY --from=two.example/b a b
FROM scratch
RUN --mount=from=three.example/c,target=/c --mount=from=First,target=/d true`})
	check(t, err)
	equal(t, "the images", fmt.Sprint(images), "[one.example/a three.example/c two.example/b]")
}

func TestAFailingStepShowsItsLineStatusAndLastOutput(t *testing.T) {
	b := newBench(t)
	_, err := b.try("FROM scratch\nRUN fine\nRUN flood\nRUN never\n")
	wantError(t, err, "Dockerfile:3: RUN flood: exited with status 7", "the last words")
	if log := strings.Join(b.log, "\n"); len(log) > 3<<20 || len(err.Error()) > 4<<10 || !strings.Contains(log, "is not shown") {
		t.Errorf("10 MiB of output made a log of %d bytes and an error of %d", len(log), len(err.Error()))
	}
	_, _ = b.try("FROM scratch\nRUN fine\nRUN flood\n")
	equal(t, "the steps taken again", b.taken(), "2")
}

func TestAStepGetsItsSecretsAndProxiesOnlyWhereAsked(t *testing.T) {
	b := newBench(t)
	b.context = img.Layer{img.File("a", "")}
	b.file.Secrets, b.file.Args = map[string][]byte{"key": []byte("made-up")}, map[string]string{"HTTP_PROXY": "proxy", "OTHER": "other"}
	r := b.build("FROM scratch\nRUN --mount=type=secret,id=key,env=KEY --mount=type=secret,id=key --mount=type=secret,id=absent one\nRUN two\n")
	first, second := b.machine.steps[0], b.machine.steps[1]
	equal(t, "the first step", fmt.Sprintln(first.Env["KEY"], len(first.Mounts), first.Mounts[0].Target, string(first.Mounts[0].File.Content)), "made-up 1 /run/secrets/key made-up\n")
	delete(second.Env, "PATH")
	equal(t, "the second", fmt.Sprint(second.Env, second.Mounts), "map[HTTP_PROXY:proxy] []")
	equal(t, "the image's variables", len(r.config.Env), 1)
}
