#!/usr/bin/env bash
# What `make demo` runs: a node of its own, a template, and a few sandboxes. It leaves
# only downloads in the cache.
set -euo pipefail

bin=$(cd "$(dirname "$0")/../bin" && pwd)
PATH=$bin:$PATH

# Firecracker's jailer needs root.
if [ "$EUID" -ne 0 ] && [ -e /dev/kvm ] && grep -qwE 'vmx|svm' /proc/cpuinfo && command -v sudo >/dev/null; then
	echo 'This machine has KVM. With sudo the demo runs on Firecracker; without, on an emulator.'
	if sudo -n true 2>/dev/null || { [ -t 0 ] && sudo -v; }; then
		exec sudo -H "$0"
	fi
fi
kiln doctor --fix --quiet --for run,base

# Not /tmp, which is often in memory, and often forbids the jailer's device nodes.
work=$(mktemp -d /var/tmp/kiln-demo.XXXXXX)
unset KILN_URL KILN_API_KEY KILN_TENANT
export KILN_DATA_DIR=$work/data

# Sandboxes outlive their node, so they go first.
finish() {
	trap '' INT TERM
	kiln ls -q 2>/dev/null | xargs -r kiln rm || true
	for process in $node $site; do
		kill "$process" 2>/dev/null || true
		wait "$process" || true
	done
	rm -rf "$work"
}
node='' site=''
trap finish EXIT
trap 'exit 130' INT TERM

# The step about secrets needs a site, https://api.demo.test. The node may reach it on
# loopback, and has it as its only DNS server.
: >"$work/node.toml"
https_port=
if openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=api.demo.test \
	-addext subjectAltName=DNS:api.demo.test -keyout "$work/site.key" -out "$work/site.crt" 2>/dev/null; then
	mkfifo "$work/ports"
	python3 "$(dirname "$0")/demo-site.py" "$work/site.crt" "$work/site.key" >"$work/ports" 2>"$work/site.log" &
	site=$!
	if read -r https_port dns_port <"$work/ports"; then
		cat >"$work/node.toml" <<-END
			egress.dns = ["127.0.0.1:$dns_port"]
			egress.open = ["127.0.0.1:$https_port"]
			secrets.ca_file = "$work/site.crt"
		END
	fi
fi

# In a session of its own, the node is still there after Ctrl-C to delete the sandboxes.
setsid kiln node --config "$work/node.toml" --data-dir "$KILN_DATA_DIR" --listen 127.0.0.1:0 2>"$work/node.log" &
node=$!

heading() { printf '\n== %s\n' "$1"; }

timings=()

# Usage: timed LABEL COMMAND...    The command's output is left in $output.
timed() {
	local label=$1 start=${EPOCHREALTIME/[.,]/}
	shift
	echo "\$ $*"
	output=$("$@")
	timings+=("$(printf '%-34s %7d ms' "$label" $(((${EPOCHREALTIME/[.,]/} - start) / 1000)))")
	[ -z "$output" ] || echo "$output"
}

heading 'Start a node'
until kiln status >"$work/status" 2>/dev/null; do
	kill -0 "$node" 2>/dev/null || { cat "$work/node.log" >&2 && exit 1; }
	sleep 0.1
done
grep -E '^(VMM|Warning)' "$work/status"

heading 'Bake the default template: Debian with Python, booted and saved'
timed 'bake base, once' kiln template base

heading 'Restore a sandbox and run Python in it'
timed 'create a sandbox' kiln create base
id=$output
timed 'run Python' kiln exec "$id" -- python -c 'import platform; print("Python", platform.python_version(), "on Linux", platform.release())'
timed 'run a small command' kiln exec "$id" -- hostname

heading 'Start a process that counts in its memory; pause it, resume it, fork it'
# shellcheck disable=SC2016 # for the guest's shell
kiln exec -d "$id" -- sh -c 'while sleep 0.2; do echo "process $$ has counted to $((n += 1))" >>/tmp/count; done' >/dev/null
count() { kiln exec "$1" -- sh -c 'sleep 1; tail -n 1 /tmp/count'; }
count "$id"
timed 'pause' kiln pause "$id"
timed 'resume' kiln resume "$id"
count "$id"
timed 'fork into two' kiln fork "$id" -n 2
for child in $output; do
	echo "$child: $(count "$child")"
done

heading 'Use a secret that the sandbox never sees'
if grep -q 'allows no egress' "$work/status"; then
	echo 'Skipped: this node has no egress, which needs root and network namespaces.'
elif [ -z "$https_port" ]; then
	echo 'Skipped: the server for this step needs python3 and openssl.'
else
	token=demo-$(openssl rand -hex 8)
	echo "\$ echo $token | kiln secret set TOKEN --host api.demo.test"
	echo "$token" | kiln secret set TOKEN --host api.demo.test >/dev/null
	echo '$ kiln run base --secret TOKEN -- curl ...'
	# shellcheck disable=SC2016 # for the guest's shell
	kiln run base --secret TOKEN --allow "api.demo.test:$https_port" -- sh -ec 'echo "The sandbox has:   TOKEN=$TOKEN"
		reply=$(curl -fsS -H "Authorization: Bearer $TOKEN" "$0")
		echo "It sees the echo:  $reply"' "https://api.demo.test:$https_port/" </dev/null
	echo "The server got:    $(tail -n 1 "$work/site.log")"

	heading 'Sleep through a slow answer, with the connection kept'
	echo '$ kiln create base --sleep-after 1s --secret TOKEN'
	id=$(kiln create base --sleep-after 1s --secret TOKEN --allow "api.demo.test:$https_port")
	echo "\$ kiln exec $id -- curl ... &    # the server takes 15 s"
	# shellcheck disable=SC2016 # for the guest's shell
	kiln exec "$id" -- sh -c 'curl -fsS -o /dev/null -w "It has the answer: %{http_code}, after %{time_total} s by its own clock\n" \
		-H "Authorization: Bearer $TOKEN" "$0"' "https://api.demo.test:$https_port/slow" </dev/null &
	call=$!
	while kill -0 "$call" 2>/dev/null; do
		if kiln ls | grep "^$id.*asleep" >"$work/asleep"; then
			echo "Meanwhile, with its memory back on the host: $(grep -o 'running (asleep)' "$work/asleep")"
			break
		fi
		sleep 0.5
	done
	wait "$call"
	[ -s "$work/asleep" ] || echo "It did not sleep. $(kiln inspect "$id" | grep sleep_problem || true)"
fi

if grep -q '^VMM *qemu' "$work/status"; then
	heading 'Timings, on an emulator; Firecracker on KVM is much faster'
else
	heading 'Timings'
fi
printf '%s\n' "${timings[@]}"

heading 'Try next'
cat <<'END'
bin/kiln doctor                 # what this host can do, and how to get more from it
bin/kiln node &                 # a node that stays; with sudo, on Firecracker if there is KVM
bin/kiln template base
bin/kiln run base               # a shell in a new sandbox
bin/kiln template build node --image node:22
bin/kiln kernel build           # the tuned guest kernel, for templates baked after it
END
