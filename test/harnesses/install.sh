#!/bin/sh
# Installs evaluation harnesses in Kiln's cache, with the Python that test/sdk/install.sh put there.
# Each gets an environment of its own, since their pins conflict.
#
# Usage: install.sh CACHE NAME...
set -eu

cache=$1 sdk=$1/sdk
shift
for name; do
	requirements=$(dirname "$0")/$name.txt environment=$cache/harnesses/$name
	! cmp -s "$requirements" "$environment/requirements.txt" || continue
	echo "Installing $name"
	[ -x "$sdk/bin/uv" ] || "$sdk/bin/python" -m pip install --quiet uv
	rm -rf "$environment"
	"$sdk/bin/uv" venv --quiet --python "$sdk/bin/python" "$environment"
	"$sdk/bin/uv" pip install --quiet --compile-bytecode --python "$environment/bin/python" --requirement "$requirements"
	cp "$requirements" "$environment/requirements.txt"
done
