package e2b

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b/uploads"
)

// A recipe is a template as an SDK describes it. It is built as a Dockerfile.
type recipe struct {
	FromImage, FromTemplate string
	FromImageRegistry       struct {
		Type, Username, Password, ServiceAccountJSON  string
		AWSAccessKeyID, AWSSecretAccessKey, AWSRegion string
	}
	Force              bool
	Steps              []step
	StartCmd, ReadyCmd string
}

type step struct {
	Type, FilesHash string
	Args            []string
	Force           bool
	// These were for the SDK itself.
	ForceUpload, ResolveSymlinks, Gzip bool
}

// A script is the Dockerfile that a recipe becomes.
type script struct {
	lines []string
	// steps has, for each line, the SDK's name for the step that it came from.
	steps  []string
	step   string
	user   string
	hashes []string
}

const (
	scriptName  = "steps"
	defaultUser = "user"
)

// prepareImage gives an image what the SDKs' helpers take for granted. A build with no
// network can do without the programs.
const prepareImage = `missing=
for need in sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do command -v "${need%:*}" >/dev/null || missing="$missing ${need#*:}"; done
if [ -n "$missing" ]; then
	{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends ca-certificates $missing; } ||
		echo "warning: the image lacks$missing, and apt-get could not add that"
fi
mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user`

// Every guest of E2B's has systemd. Here an image gets it only if its steps call systemctl, or
// leave a service enabled, as a package does even where there is no systemd.
const (
	hasServices = `ls /etc/systemd/system/multi-user.target.wants 2>/dev/null | grep -v ^e2scrub | grep -q '\.service$' || exit 0
`
	installSystemd = `[ -e /lib/systemd/systemd ] ||
	{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends systemd; } ||
	echo "warning: the image lacks systemd, and apt-get could not add it, so no service will start"`
)

// translate fills in the request's recipe.
func (r recipe) translate(c *call, request *api.BuildRequest) (*script, error) {
	s := &script{step: "base"}
	if err := r.begin(c, s, request); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(r.Steps, func(s step) bool {
		return s.Type == "RUN" && len(s.Args) > 0 && strings.Contains(s.Args[0], "systemctl")
	}) {
		if err := s.runAs("root", template.Command("/bin/sh", "-c", installSystemd)); err != nil {
			return nil, err
		}
	}
	for i, step := range r.Steps {
		s.step = strconv.Itoa(i + 1)
		if err := s.addStep(step); err != nil {
			return nil, invalid("step %d, %.20s: %v", i+1, step.Type, err)
		}
	}
	// Steps that run are what can enable a service, and they have paid for the VM already.
	if request.Init = api.InitAuto; slices.ContainsFunc(r.Steps, func(s step) bool { return s.Type == "RUN" }) {
		s.step = "finalize"
		if err := s.runAs("root", template.Command("/bin/sh", "-c", hasServices+installSystemd)); err != nil {
			return nil, err
		}
	}
	if r.StartCmd != "" {
		request.Start, request.Ready = inBash(r.StartCmd), ""
	}
	if r.ReadyCmd != "" {
		request.Ready = inBash(r.ReadyCmd)
	}
	request.ReadyTimeoutSeconds = 600
	request.Dockerfile = &api.Dockerfile{
		Name: scriptName, Text: strings.Join(s.lines, "\n") + "\n",
		NoCache: r.Force || slices.ContainsFunc(r.Steps, func(s step) bool { return s.Force }),
	}
	return s, nil
}

func (r recipe) begin(c *call, s *script, request *api.BuildRequest) error {
	if image := strings.TrimSuffix(r.FromImage, ":latest"); r.FromTemplate != "" || image == "" || image == "e2bdev/base" {
		t, err := c.v1.GetTemplate(c.ctx, toRef(cmp.Or(r.FromTemplate, api.DefaultTemplate)))
		if err != nil {
			return err
		}
		s.add("FROM %s", t.BuildID) // its tags may move while the build waits
		if s.user, request.Start, request.Ready = "root", t.Start, t.Ready; t.Config != nil {
			s.user = cmp.Or(t.Config.User, s.user)
		}
		return nil
	}
	image, err := name.ParseReference(r.FromImage)
	if err != nil {
		return invalid("%.200q is not an image's name", r.FromImage)
	}
	registry := strings.TrimPrefix(image.Context().RegistryStr(), "index.")
	switch login := r.FromImageRegistry; login.Type {
	case "":
	case "registry":
		request.Logins = map[string]*api.Credentials{registry: {Username: login.Username, Password: login.Password}}
	case "gcp":
		request.Logins = map[string]*api.Credentials{registry: {Username: "_json_key", Password: login.ServiceAccountJSON}}
	default:
		return unsupported("a login with AWS's keys", "log in as AWS, with the password from `aws ecr get-login-password`")
	}
	s.add("FROM %s", image.Name()) // in full, so that it is not taken for a template
	s.user = "root"
	s.add("USER root")
	s.add("RUN %s", template.Command("/bin/sh", "-c", prepareImage))
	return s.switchUser(defaultUser)
}

func (s *script) add(format string, args ...any) {
	s.lines, s.steps = append(s.lines, fmt.Sprintf(format, args...)), append(s.steps, s.step)
}

var (
	userPattern     = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?$`)
	modePattern     = regexp.MustCompile(`^[0-7]{3,4}$`)
	variablePattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_.-]*$`)
	// literal keeps a Dockerfile from expanding a word, and expanding lets it do only that.
	literal   = strings.NewReplacer(`\`, `\\`, `"`, `\"`, `'`, `\'`, `$`, `\$`)
	expanding = strings.NewReplacer(`\$`, `\$`, `\`, `\\`, `"`, `\"`)
)

func (s *script) addStep(st step) error {
	args := append(slices.Clone(st.Args), "", "", "", "")
	if st.Type != "RUN" && strings.ContainsAny(strings.Join(args, ""), "\r\n") {
		return fmt.Errorf("it cannot have a line break")
	}
	switch st.Type {
	case "RUN":
		return s.runAs(cmp.Or(args[1], s.user), inBash(args[0]))
	case "USER":
		return s.switchUser(args[0])
	case "WORKDIR":
		s.add(`WORKDIR "%s"`, expanding.Replace(args[0]))
	case "ENV":
		for i := 0; i < len(st.Args); i += 2 {
			if !variablePattern.MatchString(args[i]) {
				return fmt.Errorf("%.80q cannot name a variable", args[i])
			}
			s.add(`ENV %s="%s"`, args[i], expanding.Replace(args[i+1]))
		}
	case "COPY":
		return s.copy(st.FilesHash, args[0], args[1], cmp.Or(args[2], s.user), args[3])
	default:
		return fmt.Errorf("a step is COPY, RUN, ENV, WORKDIR or USER")
	}
	return nil
}

func checkUser(user string) error {
	if !userPattern.MatchString(user) {
		return fmt.Errorf("%.80q cannot name a user", user)
	}
	return nil
}

func (s *script) runAs(user, command string) error {
	if user == s.user {
		s.add("RUN %s", command)
		return nil
	}
	s.add("USER %s", user)
	s.add("RUN %s", command)
	s.add("USER %s", s.user)
	return checkUser(user)
}

// createUser adds the user $0 with the image's own tools, or by hand if it has none.
const createUser = `case $0 in *[!0-9]*) ;; *) exit ;; esac
id "$0" >/dev/null 2>&1 && exit
command -v useradd >/dev/null && exec useradd --create-home --shell /bin/bash "$0"
command -v adduser >/dev/null && exec adduser -D "$0"
set -e
n=1000
while grep -qs "^[^:]*:[^:]*:$n:" /etc/passwd /etc/group; do n=$((n + 1)); done
echo "$0:x:$n:$n::/home/$0:/bin/sh" >>/etc/passwd
echo "$0:x:$n:" >>/etc/group
mkdir -p "/home/$0"
chown "$n:$n" "/home/$0"`

// switchUser makes the user if the image lacks it.
func (s *script) switchUser(user string) error {
	if account, _, _ := strings.Cut(user, ":"); user != s.user && account != "root" {
		s.add("USER root")
		s.add("RUN %s", template.Command("/bin/sh", "-c", createUser, account))
	}
	s.user = user
	s.add("USER %s", user)
	return checkUser(user)
}

func (s *script) copy(hash, source, target, owner, mode string) error {
	if !uploads.IsHash(hash) || mode != "" && !modePattern.MatchString(mode) {
		return fmt.Errorf("it needs the hash of its files, and a mode in octal or none")
	}
	flags := "--chown=" + owner
	if mode != "" {
		flags += " --chmod=" + mode
	}
	s.hashes = append(s.hashes, hash)
	s.add("COPY %s %s", flags, template.Command(hash+literal.Replace(path.Clean("/"+source)), literal.Replace(target)))
	return checkUser(owner)
}

// inBash uses no login shell, whose profile would replace the image's PATH.
func inBash(command string) string { return template.Command("/bin/bash", "-c", command) }

var linePattern = regexp.MustCompile(scriptName + `:([0-9]+)`)

// stepOf names the step that failed, from which an SDK finds the line of its user's code. steps
// are a script's.
func stepOf(steps []string, failure error) string {
	if match := linePattern.FindStringSubmatch(failure.Error()); match != nil {
		if line, _ := strconv.Atoi(match[1]); line >= 1 && line <= len(steps) {
			return steps[line-1]
		}
	}
	return "finalize"
}
