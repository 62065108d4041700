#!/bin/sh
# Installs evaluation harnesses below the folder of test/sdk/install.sh, with its Python. Each gets
# an environment of its own, since their pins conflict.
#
# Usage: install.sh FOLDER NAME...
set -eu

folder=$1
shift
for name; do
	requirements=$(dirname "$0")/$name.txt environment=$folder/harnesses/$name
	! cmp -s "$requirements" "$environment/requirements.txt" || continue
	echo "Installing $name"
	[ -x "$folder/bin/uv" ] || "$folder/bin/python" -m pip install --quiet uv
	rm -rf "$environment"
	"$folder/bin/uv" venv --quiet --python "$folder/bin/python" "$environment"
	"$folder/bin/uv" pip install --quiet --compile-bytecode --python "$environment/bin/python" --requirement "$requirements"
	cp "$requirements" "$environment/requirements.txt"
done
