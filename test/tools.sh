#!/bin/sh
# Installs those of the named programs that are not on PATH into a folder, from
# conda-forge, for what Debian lacks or has too old.
#
# Usage: tools.sh FOLDER PROGRAM...
set -eu

folder=$1
shift
packages=
for program; do
	if ! command -v "$program" >/dev/null; then
		case $program in
		promtool) packages="$packages prometheus" ;;
		weed) packages="$packages seaweedfs" ;;
		*) packages="$packages $program" ;;
		esac
	fi
done
[ -n "$packages" ] || exit 0

if ! command -v micromamba >/dev/null; then
	echo "kiln: put$packages on PATH, or install micromamba and this will do it" >&2
	exit 1
fi
verb=create
[ ! -d "$folder/conda-meta" ] || verb=install
echo "Installing$packages"
# shellcheck disable=SC2086 # a list of words
micromamba "$verb" --quiet --yes --prefix "$folder" --channel conda-forge $packages
